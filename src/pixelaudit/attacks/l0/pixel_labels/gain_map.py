"""Where one-pixel edits have helped, and so which to try next."""

import torch
from torch import Tensor

from pixelaudit.attacks.l0.pixel.proposals import Probes
from pixelaudit.attacks.l0.sweep import palette_for
from pixelaudit.core.threat import TINY, per_image
from pixelaudit.oracle.batch import Batch

_SIZE_POWER = 2  # at first, an edit is expected to gain as its colour distance to this power
_LEAST_SIZE = 0.02  # so that every corner is tried in the end
# A probe speaks for its surroundings as a bell: as a share of the side, and in pixels.
_REGION_SIGMA, _NEIGHBOUR_SIGMA = 0.1, 1.0
# How many probes each wider estimate is worth beside the narrower one.
_REGION_PRIOR, _NEIGHBOUR_PRIOR, _CORNER_PRIOR = 6.0, 3.0, 1.5
_GREED = 3  # an edit's chance is its expected gain to this power
# What a failure leaves of an edit's chance while the other pixels change, and the least left.
_AFTER_FAILURE, _LEAST_CHANCE = 0.1, 1e-4
_REMEMBERED = 0.2  # of the evidence, after a restart


class GainMap:
    """Tables are (N, corners, H, W). An edit is named by its place in an image's table."""

    def __init__(self, batch: Batch, is_one_pixel: bool) -> None:
        self._random, self._is_one_pixel = batch.random, is_one_pixel
        self._palette = palette_for(batch.images)
        clean = batch.clean
        distances = torch.stack([(clean - corner).norm(dim=3) for corner in self._palette], 1)
        self._sizes = ((distances / 255) ** _SIZE_POWER + _LEAST_SIZE) * (distances > 0)
        self._chances = torch.ones_like(distances)
        self._gains, self._probes = torch.zeros_like(distances), torch.zeros_like(distances)
        _, _, height, width = distances.shape
        sides, region = (height, width), _REGION_SIGMA * (height * width) ** 0.5
        self._region = [_bell(side, region, clean) for side in sides]
        self._neighbours = [_bell(side, _NEIGHBOUR_SIGMA, clean) for side in sides]

    def draw(self, count: int) -> Tensor:
        """(N, count) distinct edits, with -1 where none is left."""
        weights = (self._expected_gains() ** _GREED * self._chances).flatten(1)
        # The largest of weights over exponential draws are a draw in proportion to the weights.
        keys = weights / -self._random.uniform(weights.shape[1]).log()
        best, edits = keys.topk(min(count, keys.shape[1]))
        return edits.where(best > 0, -1)

    def probes(self, edits: Tensor) -> Probes:
        area = self._sizes[0, 0].numel()
        return (edits % area).where(edits >= 0, -1), self._palette[edits.clamp_min(0) // area]

    def learn(self, edits: Tensor, gains: Tensor) -> None:
        """`gains` is the least that each edit was seen to bring: zero if it failed."""
        places, is_edit = edits.clamp_min(0), edits >= 0
        self._gains.flatten(1).scatter_add_(1, places, gains * is_edit)
        self._probes.flatten(1).scatter_add_(
            1, places, self._sizes.flatten(1).gather(1, places) * is_edit
        )
        # A lone pixel that fools the model passes nearly every test, so none is tried twice.
        left = 0 * gains if self._is_one_pixel else (gains > 0).float().clamp_min(_AFTER_FAILURE)
        self._chances.flatten(1).scatter_reduce_(1, places, left.where(is_edit, 1), "prod")
        if not self._is_one_pixel:
            self._chances.clamp_min_(_LEAST_CHANCE)

    def fade(self) -> None:
        """Lets a restart end in another place than the search before it."""
        self._gains *= _REMEMBERED
        self._probes *= _REMEMBERED
        self._chances **= _REMEMBERED

    def _expected_gains(self) -> Tensor:
        """Relative to the image's mean. Each estimate falls back on a wider one."""
        mean = self._gains.sum((1, 2, 3)) / self._probes.sum((1, 2, 3)).clamp_min(TINY)
        gains, probes = self._gains / per_image(mean.clamp_min(TINY)), self._probes
        near_gains, near_probes = (_blurred(table, self._neighbours) for table in (gains, probes))
        wide_gains, wide_probes = (
            _blurred(table.sum(1, keepdim=True), self._region) for table in (gains, probes)
        )
        rate = (wide_gains + _REGION_PRIOR) / (wide_probes + _REGION_PRIOR)
        rate = (near_gains.sum(1, keepdim=True) + _NEIGHBOUR_PRIOR * rate) / (
            near_probes.sum(1, keepdim=True) + _NEIGHBOUR_PRIOR
        )
        return self._sizes * (near_gains + _CORNER_PRIOR * rate) / (near_probes + _CORNER_PRIOR)


def _bell(side: int, sigma: float, like: Tensor) -> Tensor:
    places = torch.arange(side, dtype=like.dtype, device=like.device)
    bell = (-0.5 * ((places[:, None] - places) / sigma) ** 2).exp()
    return bell.where(bell > 1e-3, 0)  # subnormal numbers would be slow


def _blurred(table: Tensor, bells: list[Tensor]) -> Tensor:
    return bells[0] @ table @ bells[1]
