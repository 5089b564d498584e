"""Improves a set of pixels one at a time.

All but one of the pixels form the base, and each query tries a last one on top of it. That keeps
every query a one-pixel change to a cached image. Every few rounds the best newcomer joins the
base, and its least useful pixel leaves.
"""

import heapq
from functools import cached_property

import numpy as np

from pixelaudit.attacks.base import Step, Task
from pixelaudit.attacks.pixel.patience import Patience
from pixelaudit.attacks.pixel.proposer import Probe, Proposer
from pixelaudit.core.arrays import Floats
from pixelaudit.core.asks import Slope, SlopeAt
from pixelaudit.core.edits import Candidates, Colour, Edit
from pixelaudit.core.goal import UNDERFLOW_DEPTH

_ASK = 16
_FIRST_ASK_FOR_ONE, _FIRST_ASK_FOR_MANY = 49, 20
_POSITIONS_PER_FIRST_PROBE = 400  # a large image needs a wider first look
_MANY = 20  # with fewer pixels than this, each base is worth a second round
_TURNOVER = 0.14  # the share of the pixels that may be replaced at once
_STALE = 0.9  # what a gain is still worth once the base has changed
_SHARED_PROBES = 1024  # kept for an image's other targets


class Climb:
    def __init__(
        self, task: Task, guided: bool, one_pixel: bool, effort: int, searches_on: bool
    ) -> None:
        """`effort` is how many queries the search is meant to take at most."""
        self.effort, self._searches_on = effort, searches_on
        self.task, self._guided, self._one_pixel = task, guided, one_pixel
        self.spent = 0
        self.is_stuck = False
        self._base: dict[int, Colour] = {}
        self._worth: dict[int, float] = {}
        self._level: float | None = float(self._loss(task.logits))  # the base's loss
        self._rounds_here = 0
        self._retry: list[Probe] = []
        self._closest_here = np.inf
        top = task.logits[task.logits >= task.logits.max() - UNDERFLOW_DEPTH]
        self._noise = 4e-6 * float(np.abs(top).max())  # of float32, with a wide allowance
        self.patience = Patience(task, effort, self._noise)
        # Probes on the clean image, with their logits, from the searches for other targets.
        self._shared: dict[Probe, Floats] = task.shared.setdefault("probes", {})
        if self._shared:
            margins = task.goal.margin(np.array([*self._shared.values()]))
            self.patience.observe(margins, task.goal.margin(task.logits) - margins, effort=0.3)

    @cached_property
    def _proposer(self) -> Proposer:
        """Built on first use: with many classes, most targets are given up at a glance."""
        proposer = Proposer(self.task.clean, self.task.rng, self._one_pixel)
        if self._shared:
            losses = self._loss(np.array([*self._shared.values()]))
            proposer.learn(list(self._shared), self._gains(losses))
        return proposer

    def _loss(self, logits: Floats) -> Floats:
        """A lone pixel must beat one rival. Several do better to press on the others too."""
        margin = self.task.goal.margin(logits)
        return margin if self._one_pixel else (margin + self.task.goal.loss(logits)) / 2

    def _gains(self, losses: Floats) -> Floats:
        gains = (self._level or 0.0) - losses
        return np.where(np.abs(gains) > self._noise, gains, 0)

    def ask(self, probes: list[Probe], base: Edit) -> Step[Floats]:
        positions, colours = zip(*probes, strict=True)
        self.spent += len(probes)
        logits: Floats = yield Candidates(
            np.array(positions)[:, None], np.array(colours, np.uint8)[:, None], dict(base)
        )
        return logits

    def round(self, pixels: int) -> Step[Edit | None]:
        """One ask, of images with up to `pixels` changed. Returns an edit if it succeeds."""
        goal, proposer = self.task.goal, self._proposer
        has_stayed = self._base and self._rounds_here >= (2 if pixels < _MANY else 1)
        if proposer.fresh and (len(self._base) < pixels - 1 or has_stayed):
            self._exchange(pixels)
        if self._guided and self._rounds_here == 0:
            slope: Slope = yield SlopeAt(dict(self._base), goal)
            if goal.margin(slope.logits) < 0 and not self._searches_on:
                return dict(self._base)
            proposer.follow(slope.gradient)
            self._level = float(self._loss(slope.logits))

        probes = self._propose(pixels)
        self.is_stuck = not probes
        if self.is_stuck:
            return None
        # Setting one of the base's own pixels again asks for the base itself.
        itself = list(self._base.items())[:1] if self._level is None else []
        logits = yield from self.ask(probes + itself, self._base)
        margins, losses = goal.margin(logits), self._loss(logits)
        self._level = float(losses[-1]) if itself else self._level
        gains = self._gains(losses)
        proposer.learn(probes, gains[: len(probes)])
        self.patience.observe(margins, gains)
        self._rounds_here += 1
        self._closest_here = min(self._closest_here, float(margins.min()))
        if not self._base and len(self._shared) < _SHARED_PROBES:
            self._shared.update(zip(probes, logits, strict=True))

        if itself and margins[-1] < 0:
            return dict(self._base)
        return dict([*self._base.items(), probes[margins.argmin()]]) if margins.min() < 0 else None

    def _propose(self, pixels: int) -> list[Probe]:
        proposer, taken = self._proposer, self._base
        size = max(_ASK, round(_TURNOVER * pixels))
        if not proposer.gains:
            wide = min(self.effort // 3, self.task.positions // _POSITIONS_PER_FIRST_PROBE)
            least = _FIRST_ASK_FOR_ONE if self._one_pixel else _FIRST_ASK_FOR_MANY
            size = max(size, least, 0 if self._guided else wide)
        probes, self._retry = self._retry, []
        probes += proposer.old_favourites(1 if proposer.has_corners_left else size // 2, taken)
        probes += proposer.shades(round(size * self._share_of_shades()), taken)
        probes += proposer.corners(max(size - len(probes), 1), taken)
        return list(dict.fromkeys(probes))

    def _share_of_shades(self) -> float:
        """Colours between the corners add a little, so they are for near misses."""
        proposer = self._proposer
        if not proposer.has_corners_left:
            return 2
        best = max(proposer.fresh.values(), default=0)
        if len(proposer.gains) < 96 or self._closest_here > best:
            return 0
        return 0.35 if self._closest_here < 0.25 * best else 0.15

    def _exchange(self, pixels: int) -> None:
        proposer, rng, base = self._proposer, self.task.rng, self._base

        def value(probe: Probe) -> float:
            return proposer.fresh.get(probe, _STALE * proposer.gains[probe])

        free = [
            probe for probe, gain in proposer.gains.items() if gain > 0 and probe[0] not in base
        ]
        most = max(1, round(_TURNOVER * pixels))
        # The best on this very base goes first, and always gets in.
        ranked = heapq.nlargest(1, (probe for probe in free if probe in proposer.fresh), key=value)
        ranked += heapq.nlargest(3 * most, free, key=value)
        # Chance in the order of leaving keeps the search from swapping the same two for ever.
        leaving = sorted(base, key=lambda p: self._worth[p] * rng.lognormal(0, 0.5), reverse=True)
        arrivals = self._apart(ranked)[:most]
        for probe in arrivals:
            if len(base) >= pixels - 1:
                if not leaving or (
                    probe != arrivals[0] and value(probe) <= self._worth[leaving[-1]]
                ):
                    break
                self._release(leaving.pop())
            base[probe[0]], self._worth[probe[0]] = probe[1], value(probe)
        if arrivals:
            self._base_changed()

    def _apart(self, probes: list[Probe]) -> list[Probe]:
        """Neighbours often do the same harm, so their gains do not add up."""
        width = self.task.clean.shape[1]
        chosen: list[Probe] = []
        blocked: set[int] = set()
        for probe in probes:
            if probe[0] not in blocked:
                chosen.append(probe)
                blocked.update(
                    probe[0] + down + across for down in (-width, 0, width) for across in (-1, 0, 1)
                )
        return chosen

    def _release(self, position: int) -> None:
        probe = position, self._base.pop(position)
        self._proposer.gains[probe] = self._worth.pop(position)
        self._retry = self._retry or [probe]

    def _base_changed(self) -> None:
        self._level = None if self._base else float(self._loss(self.task.logits))
        self._rounds_here, self._closest_here = 0, np.inf
        self._proposer.fresh.clear()

    def shrink(self, edit: Edit, worth: dict[int, float]) -> None:
        """Go on from a success, to look for one with a pixel fewer."""
        known = {
            p: self._worth.get(p, self._proposer.gains.get((p, c), 0)) for p, c in edit.items()
        }
        self._base, self._worth = dict(edit), known | worth
        self._retry = []
        for position in sorted(edit, key=self._worth.__getitem__)[1::-1]:
            self._release(position)
        self._base_changed()
        self.patience.renew()
