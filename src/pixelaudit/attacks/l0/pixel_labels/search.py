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

_PROBES_PER_ROUND = 40
_BISECTIONS = 4
# A probe passes if it saves this much help: the bar. It adapts so that about this share passes.
_FIRST_BAR, _LEAST_BAR, _PASSING_SHARE, _ADAPTATION = 0.08, 0.005, 0.12, 0.3
_LEAST_GAIN = 0.01  # for a swap
_SHADES, _SHADES_BELOW = 8, 0.25  # colours between the corners are for pixels that need little help


class HelpedSearch:
    """`helper` is a dense perturbation that is just adversarial.

    `need` is the least share of it with which the pixels were seen to be adversarial: one without
    any pixels, and zero for an example.
    """

    def __init__(
        self, oracle: Oracle, batch: Batch, pixels: int, helper: Tensor, gain_map: GainMap
    ) -> None:
        self._oracle, self._batch, self._helper, self._map = oracle, batch, helper, gain_map
        self._thresholds = batch.random.uniform(*helper.shape[1:])
        self._positions = batch.criterion.classes.new_full((len(batch), pixels), -1)
        self._colours = batch.images.new_zeros(len(batch), pixels, helper.shape[3])
        self.need = helper.new_ones(len(batch))
        self._bar = self.need * _FIRST_BAR
        self._rounds = 0

    def round(self) -> None:
        """Looks for a better pixel in the place of one, or for one more while there is room."""
        slot = self._rounds % self._positions.shape[1]
        others = self._positions.clone()
        others[:, slot] = -1
        unaided = self._need_of(others)
        self._rounds += 1

        edits = self._map.draw(_PROBES_PER_ROUND)
        positions, colours = self._map.probes(edits)
        positions = positions.where((positions[..., None] != others[:, None]).all(2), -1)
        level = (unaided - self._bar).clamp_min(0)
        has_passed = self._are_adversarial(others, level, (positions, colours))
        excess = has_passed.float().mean(1) / _PASSING_SHARE - 1
        self._bar = (self._bar * (_ADAPTATION * excess.clamp_max(2)).exp()).clamp_min(_LEAST_BAR)

        own = self._positions[:, slot, None], self._colours[:, slot, None]
        is_near = self.need < _SHADES_BELOW
        shade_positions, shade_colours = shades(own, _SHADES, self._batch.random, is_near)
        positions = torch.cat(
            [positions.where(has_passed, -1), shade_positions.where(is_near[:, None], -1)], 1
        )
        colours = torch.cat([colours, shade_colours], 1)
        needs = self._tournament(others, (positions, colours))

        seen = needs[:, : edits.shape[1]].minimum(level[:, None])
        self._map.learn(edits, (unaided[:, None] - seen).where(has_passed, 0))
        least, best = needs.min(1)
        rows = (least < self.need).nonzero()[:, 0]
        self._positions[rows, slot] = positions[rows, best[rows]]
        self._colours[rows, slot] = colours[rows, best[rows]]
        self.need = self.need.minimum(least)

    def _need_of(self, others: Tensor) -> Tensor:
        if self._rounds < others.shape[1]:  # no pixel was left out
            return self.need
        whole = torch.ones_like(self.need)
        if others.shape[1] == 1:
            return whole
        clean = self._batch.clean
        return bisect(
            self._oracle,
            lambda level: self._image(others, level) - clean,
            self.need,
            whole,
            _BISECTIONS,
        )

    def _tournament(self, others: Tensor, probes: Probes) -> Tensor:
        """The least level that each probe passed, of those below `need`; or else infinity.

        One bisection serves them all, and a probe drops out once another has beaten it.
        """
        positions, colours = probes
        needs = torch.full_like(positions, torch.inf, dtype=self.need.dtype)
        low, level = torch.zeros_like(self.need), (self.need - _LEAST_GAIN).clamp_min(0)
        high = level
        for turn in range(_BISECTIONS + 2):
            has_passed = self._are_adversarial(others, level, (positions, colours))
            needs = level[:, None].where(has_passed, needs)
            is_beaten = has_passed.any(1)
            low, high = low.where(is_beaten, level), level.where(is_beaten, high)
            positions = positions.where(has_passed | ~is_beaten[:, None], -1)
            is_last = turn == _BISECTIONS
            level = low if is_last else (low + high) / 2
            is_open = (low == 0) if is_last else (low < high)
            positions = positions.where(is_open[:, None], -1)
        return needs

    def _are_adversarial(self, others: Tensor, level: Tensor, probes: Probes) -> Tensor:
        is_asked = (probes[0] >= 0) & self._oracle.active[:, None]
        if not is_asked.any():
            return is_asked
        return self._oracle.scores_of_edits(self._image(others, level), *probes).margin < 0

    def _image(self, positions: Tensor, level: Tensor) -> Tensor:
        help_ = dithered(self._helper * per_image(level), self._thresholds)
        image = (self._batch.images + help_).clamp_(0, 255).byte()
        set_pixels(image, positions, self._colours)
        return image
