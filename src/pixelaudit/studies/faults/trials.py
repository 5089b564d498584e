"""Puts faults on one image at a time, and finds out which of them change the answer."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pixelaudit.core.arrays import Flags, Floats, Ints, Pixels, images_within
from pixelaudit.core.logits import TOLERANCE, TOLERANCE_AFTER_STEPS, UNDERFLOW_DEPTH
from pixelaudit.core.resize import frame
from pixelaudit.core.streams import image_digest, stream
from pixelaudit.oracle.access import Access
from pixelaudit.oracle.criterion import criterion_for
from pixelaudit.oracle.edits import Edits, colours_at
from pixelaudit.oracle.search import Search, Subject
from pixelaudit.studies.faults.counts import Count
from pixelaudit.studies.faults.kinds import Fault, Placements, Shape

Trials = int | Literal["all"] | None

# Images differ far more than one image's trials do, so a small sample of those loses little.
SAMPLED = 256
_MOST_EXACT, _MOST_EXACT_BY_CONE = 1024, 8192
_PIXELS_AT_ONCE, _MOST_AT_ONCE = 2**22, 2048
_CLOSE_CALL = 5 * TOLERANCE
_SATURATED = 10  # above this logit, float32 sigmoids may tie


class Tried(NamedTuple):
    """Some trials of one fault on one image."""

    sites: Ints
    changed: Flags
    is_nan: Flags


class FaultTrials:
    """Use it while `access` is evaluating, and `load` each image first."""

    def __init__(self, access: Access, trials: Trials, seed: int) -> None:
        self._access, self._model, self._trials, self._seed = access, access.model, trials, seed
        self._slot = torch.zeros(1, dtype=torch.long, device=access.device)

    def trials_of(self, fault: Fault, shape: Shape) -> int:
        """For an image: all placements where that is affordable, and otherwise a sample."""
        placements = fault.count_placements(shape)
        if isinstance(self._trials, int):
            return int(min(placements, self._trials))
        has_cone = self._access.evaluator == "cone" and self._model.defence is None
        most = _MOST_EXACT_BY_CONE if has_cone and fault.suits_the_cone else _MOST_EXACT
        is_affordable = math.isfinite(placements) if self._trials == "all" else placements <= most
        return int(placements) if is_affordable else SAMPLED

    def load(self, subject: Subject) -> None:
        self._clean, self._criterion = (
            subject.clean,
            criterion_for([Search(subject, None, key=0)], 0, self._access.device),
        )
        self._base = self._tensor(subject.clean[None])
        self._access.scorer.load(self._slot, self._base, self._tensor(subject.logits[None]))

    def run(self, fault: Fault, image: Pixels) -> Iterator[Tried]:
        """`image` is the loaded one as the fault finds it: resized already, or the original."""
        rng = stream(self._seed, image_digest(image), f"fault {fault}")
        shape, is_input = self._clean.shape, np.array_equal(image, self._clean)
        at_once = images_within(_PIXELS_AT_ONCE, shape, 1, _MOST_AT_ONCE)
        for some in fault.placements(image.shape, self.trials_of(fault, image.shape), at_once, rng):
            if is_input:
                positions, colours = fault.pixels_of(some, shape)
            else:
                colours = self._resized(fault, some, image).reshape(len(some.sites), -1, shape[2])
                positions = np.arange(colours.shape[1])[None]
            places = self._tensor(positions).expand(len(colours), -1)
            slots = self._slot.repeat(len(colours))
            edits = Edits(self._base, slots, places, self._tensor(colours))
            margins = self._margins(edits).numpy(force=True)
            # A model that returns NaN has lost its answer.
            yield Tried(some.sites, ~(margins >= 0), np.isnan(margins))

    def without_fault(self) -> Count:
        margins = self._margins(Edits.none(self._base, self._slot.repeat(SAMPLED)))
        return Count(int((~(margins >= 0)).sum()), SAMPLED, is_exact=False)

    def _resized(self, fault: Fault, placements: Placements, original: Pixels) -> Pixels:
        """One at a time, since an original may be very large."""
        framed = []
        for trial in range(len(placements.sites)):
            own = Placements(placements.sites[trial, None], placements.colours[trial, None])
            [positions], [colours] = fault.pixels_of(own, original.shape)
            faulty = original.copy()
            faulty[np.divmod(positions, original.shape[1])] = colours
            framed.append(frame(faulty, self._model.framing))
        return np.stack(framed)

    def _margins(self, edits: Edits) -> Tensor:
        if self._model.is_random:  # in service it is asked once, and not for a vote
            return self._margin_of(self._access.scorer.score(edits, self._criterion))
        # A dead pixel on black, say, changes nothing.
        before = colours_at(self._base.expand(len(edits.slots), -1, -1, -1), edits.positions)
        is_visible = (before != edits.colours).flatten(1).any(1)
        margins = torch.full_like(is_visible, math.inf, dtype=torch.float64)
        if is_visible.any():
            margins[is_visible] = self._confirmed_margins(edits.part(is_visible))
        return margins

    def _confirmed_margins(self, edits: Edits) -> Tensor:
        """The user's own model decides each close call, and the next closest on either side.

        If it overturns one of those two, the fast scores cannot be trusted, and it decides all.
        """
        logits = self._access.scorer.score(edits, self._criterion)
        fast, is_close = self._margin_of(logits), self._are_close_calls(logits)
        is_asked = is_close.clone()
        for side in (~is_close & (fast < 0), ~is_close & (fast >= 0)):
            if len(rows := side.nonzero()[:, 0]):
                is_asked[rows[fast[rows].abs().argmin()]] = True
        margins = fast.masked_scatter(is_asked, self._judged(edits.part(is_asked)))
        is_overturned = (margins >= 0) != (fast >= 0)
        return self._judged(edits) if (is_overturned & ~is_close).any() else margins

    def _are_close_calls(self, logits: Tensor) -> Tensor:
        first, second = logits.topk(2).values.T
        largest = logits.maximum(first[:, None] - UNDERFLOW_DEPTH).abs().amax(1).clamp_min(1)
        is_rounded = self._model.has_coarse_scores and self._model.output != "labels"
        doubt = TOLERANCE_AFTER_STEPS if is_rounded and self._access.is_white_box else _CLOSE_CALL
        may_tie: Tensor = (second > _SATURATED) & (self._model.output == "sigmoids")
        return ~(self._margin_of(logits).abs() > doubt * largest) | may_tie

    def _judged(self, edits: Edits) -> Tensor:
        logits = self._access.clean_judge.logits(list(edits.render().numpy(force=True)))
        return self._margin_of(self._tensor(np.stack(logits)))

    def _margin_of(self, logits: Tensor) -> Tensor:
        return self._criterion.margin(logits[None])[0].double()

    def _tensor(self, array: Floats | Ints) -> Tensor:
        return torch.from_numpy(array.copy()).to(self._access.device)
