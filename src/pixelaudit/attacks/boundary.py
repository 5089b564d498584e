"""What the decision-based attacks share: a first wrong answer, and the way back to the boundary."""

from collections.abc import Callable

import torch
from torch import Tensor

from pixelaudit.core.threat import per_image
from pixelaudit.oracle.batch import Batch, Streams
from pixelaudit.oracle.oracle import Oracle

# The first tries grow from this many grey levels by this factor, so that the start is a near one.
_FIRST_RADIUS, _GROWTH = 8, 1.25
_GREY_SHARE = 0.3


def is_adversarial(oracle: Oracle, delta: Tensor, rows: Tensor | None = None) -> Tensor:
    """All that a label tells. It is false for an image that was not asked about."""
    return oracle.scores(delta, rows).margin < 0


def find_start(oracle: Oracle, batch: Batch) -> tuple[Tensor, Tensor]:
    """Signs and a radius in grey levels whose product meets the criterion.

    It tries random patterns, ever stronger and then of any strength. An image that none of them
    fools spends all of its queries here.
    """
    signs, radius = torch.ones_like(batch.clean), batch.logits.new_zeros(len(batch)).float()
    rows, strength = oracle.active, float(_FIRST_RADIUS)
    while (rows := rows & oracle.active).any():
        signs = _random_pattern(batch, rows).where(per_image(rows), signs)
        drawn = _FIRST_RADIUS * (255 / _FIRST_RADIUS) ** batch.random.uniform(rows=rows).sqrt()
        radius = (drawn if strength > 255 else torch.full_like(drawn, strength)).where(rows, radius)
        rows = rows & ~is_adversarial(oracle, signs * per_image(radius), rows)
        strength = min(strength * _GROWTH, 256)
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
    return 2.0 * random.integers(2, *shape, rows=rows) - 1


def dithered(delta: Tensor, thresholds: Tensor) -> Tensor:
    """Rounds each value away from zero if its fraction passes its own threshold, in 0..1.

    Plain rounding would move all equal values at once. This way an 8-bit image follows a growing
    perturbation one value at a time, so the boundary can be found far more finely than a level.
    """
    whole = delta.trunc()
    return whole + delta.sign() * ((delta - whole).abs() > thresholds)


def bisect(oracle: Oracle, path: Callable[[Tensor], Tensor], high: Tensor, steps: int) -> Tensor:
    """The least place on a path of perturbations that was seen to be adversarial, as `high` is."""
    low = torch.zeros_like(high)
    for _ in range(steps):
        middle = (low + high) / 2
        is_past = is_adversarial(oracle, path(middle))
        low, high = low.where(is_past, middle), middle.where(is_past, high)
    return high
