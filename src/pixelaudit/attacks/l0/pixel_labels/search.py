"""A greedy swap search whose loss is how much help the pixels need to change the answer."""

import torch
from torch import Tensor

from pixelaudit.attacks.boundary import bisect, dithered
from pixelaudit.attacks.l0.pixel.proposals import Probes, shades
from pixelaudit.attacks.l0.pixel_labels.gain_map import GainMap
from pixelaudit.attacks.l0.sweep import set_pixels
from pixelaudit.core.threat import per_image
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

# Short rounds serve the easy images. Later ones are longer, as each new base costs a whole pass.
_FIRST_PROBES, _LATER_PROBES, _SHORT_ROUNDS_PER_PIXEL = 40, 96, 3
_BISECTIONS = 4
# A probe passes if it saves this much help: the bar. It adapts so that about this share passes.
_FIRST_BAR, _LEAST_BAR, _PASSING_SHARE, _ADAPTATION = 0.08, 0.005, 0.12, 0.3
_MOST_EXCESS = 2  # of that share, as one round counts it
_LEAST_GAIN = 0.01  # for a swap
# Pixels that need less help than this are a near miss, and get colours between the corners.
_NEAR_MISS, _SHADES = 0.3, 12


class HelpedSearch:
    """A helper is a dense perturbation that is just adversarial, and a level is a share of it.

    `need` is the least level at which the pixels were seen to be adversarial: one without any
    pixels, and zero for an example.
    """

    def __init__(self, oracle: Oracle, batch: Batch, pixels: int) -> None:
        self._oracle, self._batch, self._pixels = oracle, batch, pixels
        self._gain_map = GainMap(batch, is_one_pixel=pixels == 1)
        self._helper = torch.zeros_like(batch.clean)
        self._thresholds = batch.random.uniform(*batch.images.shape[1:])
        self._positions = batch.criterion.classes.new_full((len(batch), pixels), -1)
        self._colours = batch.images.new_zeros(len(batch), pixels, batch.images.shape[3])
        self.need = self._helper.new_ones(len(batch))
        self._bar = self.need * _FIRST_BAR
        self._is_kept = torch.zeros_like(oracle.active)
        self._rounds = 0

    def restart(self, helper: Tensor) -> None:
        """A near miss gets one more helper to try with. Other images start without pixels."""
        self._is_kept = (self.need < _NEAR_MISS) & ~self._is_kept
        self._positions[~self._is_kept] = -1
        self._helper = helper
        self._gain_map.fade()
        self.need = self._need_of(self._positions, (~self._is_kept).float())

    def round(self) -> None:
        """Looks for a better pixel in the place of one, or for one more while there is room."""
        slot, others = self._rounds % self._pixels, self._positions.clone()
        others[:, slot] = -1
        is_short = self._rounds < _SHORT_ROUNDS_PER_PIXEL * self._pixels
        self._rounds += 1
        has_others, is_vacant = (others >= 0).any(1), self._positions[:, slot] < 0
        without = self._need_of(others, self.need.where(has_others & ~is_vacant, 1))
        without = self.need.where(is_vacant, without)

        edits = self._gain_map.draw(_FIRST_PROBES if is_short else _LATER_PROBES)
        positions, colours = self._gain_map.probes(edits)
        positions = positions.where((positions[..., None] != others[:, None]).all(2), -1)
        level = (without - self._bar).clamp_min(0)
        has_passed = self._are_adversarial(others, level, (positions, colours))
        excess = (has_passed.float().mean(1) / _PASSING_SHARE - 1).clamp_max(_MOST_EXCESS)
        self._bar = (self._bar * (_ADAPTATION * excess).exp()).clamp(_LEAST_BAR, 1)

        shade_positions, shade_colours = self._shades(slot)
        positions = torch.cat([positions.where(has_passed, -1), shade_positions], 1)
        colours = torch.cat([colours, shade_colours], 1)
        needs = self._tournament(others, (positions, colours))
        gains = without[:, None] - needs[:, : edits.shape[1]].minimum(level[:, None])
        self._gain_map.learn(edits, gains * has_passed)

        least, best = needs.min(1)
        rows = (least < self.need).nonzero()[:, 0]
        self._positions[rows, slot] = positions[rows, best[rows]]
        self._colours[rows, slot] = colours[rows, best[rows]]
        self.need = self.need.minimum(least)

    def _shades(self, slot: int) -> Probes:
        is_near = self.need < _NEAR_MISS
        own = self._positions[:, slot, None], self._colours[:, slot, None]
        positions, colours = shades(own, _SHADES, self._batch.random, is_near)
        return positions.where(is_near[:, None], -1), colours

    def _need_of(self, positions: Tensor, least: Tensor) -> Tensor:
        """Of the pixels at `positions`. Where `least` is one, that is the answer at no query."""

        def path(level: Tensor) -> Tensor:
            return self._image(positions, level) - self._batch.clean

        return bisect(self._oracle, path, least, torch.ones_like(least), _BISECTIONS)

    def _tournament(self, others: Tensor, probes: Probes) -> Tensor:
        """The least level below `need` that each probe passed, or else infinity.

        One bisection serves them all, and a probe drops out once another has beaten it. If every
        level is passed, the last is zero, where a success is an example.
        """
        positions, colours = probes
        needs = torch.full_like(positions, torch.inf, dtype=self.need.dtype)
        low = torch.zeros_like(self.need)
        high = level = (self.need - _LEAST_GAIN).clamp_min(0)
        for turn in range(_BISECTIONS + 2):
            has_passed = self._are_adversarial(others, level, (positions, colours))
            needs = level[:, None].where(has_passed, needs)
            is_passed = has_passed.any(1)
            low, high = low.where(is_passed, level), level.where(is_passed, high)
            level, is_open = (low + high) / 2, low < high
            if turn == _BISECTIONS:
                level, is_open = low, is_open & (low == 0)
            positions = positions.where((has_passed | ~is_passed[:, None]) & is_open[:, None], -1)
        return needs

    def _are_adversarial(self, others: Tensor, level: Tensor, probes: Probes) -> Tensor:
        is_wanted = (probes[0] >= 0) & self._oracle.active[:, None]
        if not is_wanted.any():
            return is_wanted
        return self._oracle.scores_of_edits(self._image(others, level), *probes).margin < 0

    def _image(self, positions: Tensor, level: Tensor) -> Tensor:
        delta = dithered(self._helper * per_image(level), self._thresholds)
        image = (self._batch.images + delta).clamp_(0, 255).byte()
        set_pixels(image, positions, self._colours)
        return image
