"""What the decision-based attacks share: a first wrong answer, and the way back to the boundary."""

from collections.abc import Callable

import torch
from torch import Tensor

from pixelaudit.core.threat import in_range, per_image
from pixelaudit.oracle.batch import Batch, Streams
from pixelaudit.oracle.oracle import Oracle

# The first `_RAMP` tries grow from this many grey levels to 255, so that the start is a near one.
_FIRST_RADIUS, _RAMP = 8, 16
_GREY_SHARE = 0.3


def is_adversarial(oracle: Oracle, delta: Tensor, rows: Tensor | None = None) -> Tensor:
    """All that a label tells. It is false for an image that was not asked about."""
    return oracle.scores(delta, rows).margin < 0


def find_start(oracle: Oracle, batch: Batch, tries: int) -> tuple[Tensor, Tensor]:
    """Signs and a radius in grey levels whose product is adversarial, or else a radius of zero.

    It tries random patterns, ever stronger and then of any strength.
    """
    clean, rows = batch.clean, oracle.active
    signs, radius = torch.ones_like(clean), clean.new_zeros(len(batch))
    for attempt in range(tries):
        if not (rows := rows & oracle.active).any():
            break
        drawn = batch.random.uniform(rows=rows).sqrt()
        share = torch.full_like(drawn, attempt / _RAMP) if attempt < _RAMP else drawn
        strength = _FIRST_RADIUS * (255 / _FIRST_RADIUS) ** share
        signs = _random_pattern(batch, rows).where(per_image(rows), signs)
        is_found = is_adversarial(oracle, in_range(signs * per_image(strength), clean), rows)
        radius, rows = strength.where(is_found, radius), rows & ~is_found
    return signs, radius


def _random_pattern(batch: Batch, rows: Tensor) -> Tensor:
    """Signs that are constant in cells of a random height and width: noise, stripes or blocks."""
    _, height, width, channels = batch.images.shape
    random, device = batch.random, batch.images.device
    signs = random_signs(random, height, width, channels, rows=rows)
    signs = signs[..., :1].where(random.uniform(1, 1, 1, rows=rows) < _GREY_SHARE, signs)
    for axis, side in ((1, height), (2, width)):
        cell = (2 * side) ** random.uniform(1, rows=rows)
        cells = (torch.arange(side, device=device) / cell).long()
        shape = (-1, side, 1, 1) if axis == 1 else (-1, 1, side, 1)
        signs = signs.gather(axis, cells.view(shape).expand_as(signs))
    return signs


def random_signs(random: Streams, *shape: int, rows: Tensor | None = None) -> Tensor:
    return 2 * random.integers(2, *shape, rows=rows).float() - 1


def dithered(delta: Tensor, thresholds: Tensor) -> Tensor:
    """Rounds each value away from zero if its fraction passes its own threshold, in 0..1.

    Plain rounding would move all equal values at once. This way an 8-bit image follows a growing
    perturbation one value at a time, so the boundary can be found far more finely than a level.
    """
    whole = delta.trunc()
    return whole + delta.sign() * ((delta - whole).abs() > thresholds)


def bisect(
    oracle: Oracle, path: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, steps: int
) -> Tensor:
    """The least place on a path of perturbations that was seen to be adversarial, or else `high`.

    It asks nothing about an image whose two ends are the same.
    """
    rows = low < high
    for _ in range(steps if (rows & oracle.active).any() else 0):
        middle = (low + high) / 2
        is_past = is_adversarial(oracle, path(middle), rows)
        low, high = low.where(is_past, middle), middle.where(is_past, high)
    return high
