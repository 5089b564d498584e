"""Random squares of stripes for the black-box Lp attacks, drawn most where they have paid."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pixelaudit.attacks.boundary import random_signs
from pixelaudit.core.threat import L2, TINY, per_image
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

# Edges of the frequency bands, in radians a pixel. Networks differ widely in which ones they see.
_BAND_EDGES = (0.0, 0.2, 0.6, 1.2, 2.0, 3.0, math.pi * math.sqrt(2))
_BANDS = len(_BAND_EDGES) - 1
_REGIONS_ACROSS = 5
# After n queries, a square covers _AREA / n ** _AREA_DECAY of the image.
_AREA, _AREA_DECAY = 2, 0.8
_MEMORY = 0.998  # what a reward is still worth one query later
_PRIOR_DRAWS = 3  # how many draws the mean reward is worth beside an arm's own
_GREED = 1.5  # an arm's chance is its mean reward to this power


class Texture(NamedTuple):
    square: Tensor  # a mask (N, H, W, 1)
    wave: Tensor  # (N, H, W, C), within -1..1, and zero outside the square

    def painted_on(self, signs: Tensor) -> Tensor:
        """The L-inf move. Where it would change nothing, it inverts the square instead."""
        painted = (2 * (self.wave > 0).float() - 1).where(self.square, signs)
        is_same = (painted == signs).flatten(1).all(1)
        return (-signs).where(self.square & per_image(is_same), painted)

    def added_to(self, direction: Tensor, length: Tensor) -> Tensor:
        """The L2 move, from one unit vector to another."""
        return unit(direction + per_image(length) * unit(self.wave))


def unit(delta: Tensor) -> Tensor:
    return delta / per_image(L2(None).size(delta).clamp_min(TINY))


def live_rows(oracle: Oracle) -> Tensor:
    return oracle.active.nonzero()[:, 0]


class _Bandit:
    """For each image, draws arms by their mean reward."""

    def __init__(self, batch: Batch, arms: int) -> None:
        self._random = batch.random
        self._rewards = batch.images.new_zeros(len(batch), arms, dtype=torch.float32)
        self._draws = torch.zeros_like(self._rewards)
        self._last = torch.zeros_like(batch.criterion.classes)

    def draw(self) -> Tensor:
        mean = self._rewards.sum(1, keepdim=True) / self._draws.sum(1, keepdim=True).clamp_min(1)
        relative = (self._rewards / mean.clamp_min(TINY) + _PRIOR_DRAWS) / (
            self._draws + _PRIOR_DRAWS
        )
        # The largest of weights over exponential draws is a draw in proportion to the weights.
        exponential = -self._random.uniform(relative.shape[1]).log()
        self._last = (relative**_GREED / exponential).argmax(1)
        return self._last

    def learn(self, rows: Tensor, rewards: Tensor) -> None:
        self._rewards.mul_(_MEMORY)[rows, self._last[rows]] += rewards
        self._draws.mul_(_MEMORY)[rows, self._last[rows]] += 1


class Textures:
    """Learns, for each image, which frequencies, in grey or in colour, and which regions matter."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._draws = batch, 0
        self._kinds, self._regions = _Bandit(batch, 2 * _BANDS), _Bandit(batch, _REGIONS_ACROSS**2)
        self._edges = batch.images.new_tensor(_BAND_EDGES, dtype=torch.float32)

    def draw(self, live: Tensor, enlargement: Tensor | float = 1) -> Texture:
        """For the rows `live` alone, so that a few stubborn images cost no more than their share.

        The squares shrink with each draw. `enlargement` multiplies each image's side.
        """
        _, height, width, channels = self._batch.images.shape
        self._draws += 1
        side = math.sqrt(height * width * _AREA / self._draws**_AREA_DECAY) * enlargement
        random, kind, region = self._batch.random, self._kinds.draw(), self._regions.draw()
        band, is_grey = kind % _BANDS, kind < _BANDS
        within_band, angle, phase = random.uniform(3).unbind(1)
        frequency = self._edges[band].lerp(self._edges[band + 1], within_band)
        angle, phase = math.pi * angle, 2 * math.pi * phase
        rows, down = self._axis(height, region // _REGIONS_ACROSS, side, frequency * angle.cos())
        columns, across = self._axis(width, region % _REGIONS_ACROSS, side, frequency * angle.sin())
        square = (rows[live, :, None] & columns[live, None])[..., None]
        stripes = ((down + phase[:, None])[live, :, None] + across[live, None]).cos()[..., None]
        colour = random_signs(random, 1, 1, channels).masked_fill(per_image(is_grey), 1)
        return Texture(square, stripes * square * colour[live])

    def learn(self, rows: Tensor, rewards: Tensor) -> None:
        """What the last draw brought these rows. It is never negative, and on any scale."""
        self._kinds.learn(rows, rewards)
        self._regions.learn(rows, rewards)

    def _axis(
        self, length: int, region: Tensor, side: Tensor | float, frequency: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Which rows or columns a square covers, and the phase of its stripes at each."""
        place, rounding = self._batch.random.uniform(2).unbind(1)
        covered = (rounding + side).floor().clamp(1, length)
        centre = (region + place) * length / _REGIONS_ACROSS
        start = (centre - covered / 2).round().clamp_min(0).minimum(length - covered)
        offsets = torch.arange(length, device=start.device) - start[:, None]
        is_covered = (offsets >= 0) & (offsets < covered[:, None])
        return is_covered, offsets * frequency.clamp(-math.pi, math.pi)[:, None]
