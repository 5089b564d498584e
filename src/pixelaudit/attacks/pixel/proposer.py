"""Chooses the next pixels to try."""

import heapq
from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np

from pixelaudit.attacks.pixel.response_map import ResponseMap, best_apart, by_corner
from pixelaudit.core.arrays import Floats, Ints, Pixels
from pixelaudit.core.edits import Colour, corner_colours

Probe: TypeAlias = tuple[int, Colour]

_STEEP_SHARE = 0.5  # of an ask, straight from the gradient
_COLOUR_STEPS = (8, 30, 90)
_DOUBLE_STEPS = 0.3  # some colours are no better until two channels have moved
_SMOOTHING = 3  # pixels over which the steepness is averaged
_STEEPNESS_POWER = 0.4
_LEAN = 0.6


class Proposer:
    """`gains` has each probe's latest gain; those in `fresh` were made on the current base."""

    def __init__(self, clean: Pixels, rng: np.random.Generator, one_pixel: bool) -> None:
        self._clean, self._rng = clean, rng
        self._map = ResponseMap(clean, rng, one_pixel)
        self._corners = [tuple(colour) for colour in corner_colours(clean.shape[2]).tolist()]
        self._predicted: Floats | None = None
        self._prior: Floats | None = None
        self.gains: dict[Probe, float] = {}
        self.fresh: dict[Probe, float] = {}

    @property
    def has_corners_left(self) -> bool:
        return self._map.untried > 0

    def learn(self, probes: Sequence[Probe], gains: Floats) -> None:
        measured = dict(zip(probes, gains.tolist(), strict=True))
        new = [probe for probe in measured if probe[1] in self._corners and probe not in self.gains]
        self._map.record(
            np.array([position for position, _ in new], int),
            np.array([self._corners.index(colour) for _, colour in new], int),
            np.array([measured[probe] for probe in new]),
        )
        self.gains.update(measured)
        self.fresh.update(measured)

    def follow(self, gradient: Floats) -> None:
        """A gradient (positions, channels) is a poor guide to a change as large as ours, but
        it shows which regions matter, and leans towards the right colours."""
        from scipy.ndimage import uniform_filter  # slow to import, and only needed here

        slopes = gradient.reshape(self._clean.shape).transpose(2, 0, 1).astype(np.float32)
        planes = self._clean.transpose(2, 0, 1).astype(np.float32)
        self._predicted = by_corner(slopes * planes, slopes * (planes - 255))
        steepness = np.maximum(uniform_filter(np.abs(slopes).sum(axis=0), _SMOOTHING), 1e-20)
        lean = 1 + _LEAN * np.tanh(self._predicted / (255 * steepness))
        self._prior = lean * (steepness / steepness.mean() + 0.05) ** _STEEPNESS_POWER

    def corners(self, count: int, taken: Collection[int]) -> list[Probe]:
        """Untried corner colours at positions that are not taken."""
        probes: list[Probe] = []
        if self._predicted is not None:
            steep = self._as_probes(
                *best_apart(
                    self._map.without_tried(self._predicted), round(_STEEP_SHARE * count), taken
                )
            )
            probes += steep
        if not self.gains:
            return probes + self._as_probes(*self._map.grid(count - len(probes)))
        promise = self._map.promise()
        if self._prior is not None:
            promise *= self._prior
        return probes + self._as_probes(
            *best_apart(promise, count - len(probes), [*taken, *(p for p, _ in probes)])
        )

    def shades(self, count: int, taken: Collection[int]) -> list[Probe]:
        """The best positions, with their best colour moved along a channel or two."""
        leaders: dict[int, Colour] = {}
        free = (probe for probe in self.fresh if probe[0] not in taken)
        for position, colour in heapq.nlargest(100, free, key=self.fresh.__getitem__):
            leaders.setdefault(position, colour)
        parents, rng = list(leaders.items()), self._rng
        probes = []
        for _ in range(count if parents else 0):
            position, colour = parents[(rng.geometric(0.3) - 1) % len(parents)]
            shade = self._nudged(colour)
            if rng.random() < _DOUBLE_STEPS:
                shade = self._nudged(shade)
            if (position, shade) not in self.fresh:
                probes.append((position, shade))
        return probes

    def _nudged(self, colour: Colour) -> Colour:
        rng = self._rng
        channel = int(rng.integers(len(colour)))
        step = round(rng.normal(0, _COLOUR_STEPS[rng.integers(len(_COLOUR_STEPS))]))
        if (colour[channel], step > 0) in ((0, False), (255, True)):
            step = -step
        value = min(max(colour[channel] + step, 0), 255)
        return (*colour[:channel], value, *colour[channel + 1 :])

    def old_favourites(self, count: int, taken: Collection[int]) -> list[Probe]:
        """What did best on earlier bases, and has not been tried on this one."""
        stale = (p for p in self.gains if p not in self.fresh and p[0] not in taken)
        return heapq.nlargest(count, stale, key=self.gains.__getitem__)

    def _as_probes(self, positions: Ints, corners: Ints) -> list[Probe]:
        colours = (self._corners[corner] for corner in corners.tolist())
        return list(zip(positions.tolist(), colours, strict=True))
