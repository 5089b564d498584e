"""Shrinks a change among 8-bit images.

Rounding the smallest float example usually undoes it. Here every look is at an image in whole grey
levels, while the change behind it stays a float and gathers the gradients.
"""

import math

from pixelaudit.attacks.faint.norms import EUCLID, LINF, TINY, in_range, total
from pixelaudit.attacks.faint.rows import Look, Looks, Rows

# The step, and the radius's own change: shares of the radius, at the start and at the end.
_STEP, _SWING = (0.7, 0.01), (0.05, 0.002)


def _faded(ends: tuple[float, float], step: int, steps: int) -> float:
    return ends[1] + (ends[0] - ends[1]) * (1 + math.cos(math.pi * step / steps)) / 2


def shrink_l2(rows: Rows, steps: int) -> Looks:
    """From `rows.change`, by the radius rule of Fast Minimum-Norm (Pintor et al.)."""
    rows.least = rows.each(math.inf)
    for step in range(steps):
        yield Look(EUCLID.whole(rows.change, rows), soft=False)
        swing, size, short = (
            _faded(_SWING, step, steps),
            EUCLID.size(rows.change),
            rows.margin + rows.lead,
        )
        rows.least = rows.least.minimum(size).where(short < 0, rows.least)
        downhill = -EUCLID.steepest(rows.gradient)
        # Until the first success, aim for where a straight line would meet the boundary.
        gap = (short / total(-downhill * rows.gradient).clamp_min(TINY)).minimum(size + 255)
        longer = size.where(rows.least.isfinite(), size + gap) * (1 + swing)
        radius = (size * (1 - swing)).minimum(rows.least).where(short < 0, longer).clamp_min(1)
        moved = in_range(rows.change + downhill * (radius * _faded(_STEP, step, steps)), rows)
        rows.change = in_range(EUCLID.steepest(moved) * radius, rows)


def shrink_linf(rows: Rows, steps: int) -> Looks:
    """From `rows.change`, with projected steps at a whole radius just under the best so far."""
    rows.least, rows.radius = rows.each(math.inf), LINF.size(rows.change).round().clamp_min(1)
    rows.misses = rows.each(0)
    for _ in range(steps):
        rows.change = LINF.project(rows.change, rows.radius, rows)
        yield Look(rows.change.round(), soft=False)
        size, short = LINF.size(rows.change.round()), rows.margin + rows.lead
        rows.least = size.where(short < 0, rows.least)
        gap = (short / total(rows.gradient.abs()).clamp_min(TINY)).clamp(0.5, 64)
        shorter = (rows.least * 0.97).floor()
        rows.radius = shorter.where(
            rows.least.isfinite(), (rows.radius + gap).ceil().clamp_max(255)
        )
        rows.misses = (rows.misses + 1).where(short >= 0, 0)
        rows.change = rows.change - rows.gradient.sign() * (rows.radius / (2 + rows.misses / 2))
        rows.awake = rows.awake & (rows.radius >= 1)
