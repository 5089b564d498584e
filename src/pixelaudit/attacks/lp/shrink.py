"""Shrinks a perturbation among 8-bit images.

Rounding the smallest float example usually undoes it. Here every query is of an image in whole grey
levels, while the perturbation behind it stays a float and gathers the gradients.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pixelaudit.core.threat import TINY, in_range, per_image, total
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

# The step, and the radius's own change: shares of the radius, at the start and at the end.
_STEP, _SWING = (0.7, 0.01), (0.05, 0.002)


def _annealed(ends: tuple[float, float], step: int, steps: int) -> float:
    return ends[1] + (ends[0] - ends[1]) * (1 + math.cos(math.pi * step / steps)) / 2


def shrink_l2(
    oracle: Oracle, batch: Batch, delta: Tensor, steps: int, loss_of: Callable[[Tensor], Tensor]
) -> None:
    """By the radius rule of Fast Minimum-Norm (Pintor et al.)."""
    clean, threat, lead = batch.clean, batch.threat_model, oracle.lead
    least = clean.new_full((len(clean),), math.inf)
    for step in range(steps):
        _, margin, gradient = oracle.value_and_grad(delta, loss_of)
        swing, size, short = (
            _annealed(_SWING, step, steps),
            threat.size(delta),
            (margin + lead).float(),
        )
        least = least.minimum(size).where(short < 0, least)
        downhill = -threat.steepest(gradient)
        # Until the first success, aim for where a straight line would meet the boundary.
        gap = (short / total(-downhill * gradient).clamp_min(TINY)).minimum(size + 255)
        longer = size.where(least.isfinite(), size + gap) * (1 + swing)
        radius = per_image(
            (size * (1 - swing)).minimum(least).where(short < 0, longer).clamp_min(1)
        )
        moved = in_range(delta + downhill * (radius * _annealed(_STEP, step, steps)), clean)
        delta = in_range(threat.steepest(moved) * radius, clean)


def shrink_linf(
    oracle: Oracle, batch: Batch, delta: Tensor, steps: int, loss_of: Callable[[Tensor], Tensor]
) -> None:
    """By projected steps at a whole radius just under the best so far."""
    clean, threat, lead = batch.clean, batch.threat_model, oracle.lead
    radius = threat.size(delta).round().clamp_min(1)
    least, misses = torch.full_like(radius, math.inf), torch.zeros_like(radius)
    for _ in range(steps):
        delta = in_range(delta.clamp(-per_image(radius), per_image(radius)), clean)
        _, margin, gradient = oracle.value_and_grad(delta, loss_of, rows=radius >= 1)
        short = (margin + lead).float()
        least = threat.size(delta.round()).where(short < 0, least)
        gap = (short / total(gradient.abs()).clamp_min(TINY)).clamp(0.5, 64)
        radius = (
            (least * 0.97).floor().where(least.isfinite(), (radius + gap).ceil().clamp_max(255))
        )
        misses = (misses + 1).where(short >= 0, 0)
        delta = delta - gradient.sign() * per_image(radius / (2 + misses / 2))
