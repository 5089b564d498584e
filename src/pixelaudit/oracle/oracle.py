"""An attack's only way to the model. It counts queries, and sees that examples are confirmed."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.outcome import StopReason, model_failed
from pixelaudit.core.threat import L0
from pixelaudit.oracle.batch import Batch, Streams
from pixelaudit.oracle.canvas import Canvas
from pixelaudit.oracle.claims import Claims, Render
from pixelaudit.oracle.criterion import criterion_for
from pixelaudit.oracle.disguise import Disguise
from pixelaudit.oracle.edits import Edits, are_valid_edits, colours_at, differing
from pixelaudit.oracle.forms import Gradient
from pixelaudit.oracle.search import Search
from pixelaudit.oracle.tally import Tally, is_rival_hidden

if TYPE_CHECKING:
    from pixelaudit.attacks import Attack
    from pixelaudit.oracle.access import Access

Answer = TypeVar("Answer")
Report = Callable[[list[Search], float], None]  # those that ended, and the share of others done
_MOST_IDLE_CALLS = 1000
_EDITS = (
    "edits need a uint8 base (N, H, W, C), positions (N, Q, pixels) within the image, and colours "
    "(N, Q, pixels, C) as integers"
)


class Scores(NamedTuple):
    """What was not asked has the clean logits and an infinite margin."""

    logits: Tensor
    margin: Tensor  # below zero, the criterion is met


class Evaluation(NamedTuple):
    """What was not asked has an infinite loss and margin, and no gradient."""

    loss: Tensor
    margin: Tensor
    gradient: Tensor  # of the loss, for each grey level


class _AllEndedError(Exception):
    """Leaves an attack's loop once no image is left in it."""


def run_attack(
    attack: "Attack", access: "Access", searches: Iterator[Search], report: Report
) -> None:
    while first := list(islice(searches, access.lanes_for(attack))):
        with access.evaluating(), access.autograd_mode(attack):
            oracle = Oracle(attack, access, first, searches, report)
            with suppress(_AllEndedError):
                if attack.run(oracle, oracle.batch) is not None:  # type: ignore[func-returns-value]
                    raise InputError(
                        f"{attack.name}: `run` must neither return nor yield candidates, but hand "
                        "them to the oracle, as with oracle.submit(delta)"
                    )
            oracle.close()


class Oracle:
    """Each call takes tensors with a row for each image of the batch, and asks about the active.

    An image stops being active once it is fooled, or has spent its queries. When none is left, the
    next call ends the attack, so its loop need not check. `rows` narrows a call to a mask.
    """

    def __init__(
        self, attack: "Attack", access: "Access", searches: list[Search],
        waiting: Iterator[Search], report: Report,
    ) -> None:  # fmt: skip
        self._attack, self._access, self._waiting, self._report = attack, access, waiting, report
        self._searches, self._form = searches, access.form_for(attack)
        self._is_sparse = isinstance(attack.threat_model, L0)
        subject, count, device = searches[0].subject, len(searches), access.device
        counts = torch.zeros(count, dtype=torch.long, device=device)
        images = counts.new_zeros(count, *subject.clean.shape, dtype=torch.uint8)
        self._canvas = Canvas(images, access.region)
        self.batch = Batch(
            self._canvas.cropped(images),
            torch.from_numpy(subject.logits).to(device).repeat(count, 1),
            criterion_for(searches, attack.required_confidence, device),
            attack.threat_model,
            Streams(counts.clone()),
            counts.bool(),
            [None for _ in searches],
            [{} for _ in searches] if attack.target == "all" else [],
        )
        self.query_cap = attack.query_cap(tuple(self.batch.images.shape[1:]))
        self._tally = Tally(self.batch, access.model.has_coarse_scores and not access.unsaturated)
        self.active, self._is_occupied, self._asked = (counts.bool() for _ in range(3))
        self._disguise: Disguise | None = None
        self._idle_calls = self._unshared_passes = 0
        judge = access.judge_for(attack)
        self._claims = Claims(
            searches, self.batch, self._canvas, judge, access.breaker, attack.wanted_confidence
        )
        self._load(torch.arange(count, device=device), searches[:])

    @property
    def remaining(self) -> Tensor:
        """Each image's queries. Only for an Lp attack does a gradient count as one."""
        tally = self._tally
        return tally.caps - tally.queries - (0 if self._is_sparse else tally.gradients)

    @property
    def lead(self) -> Tensor:
        """How far below zero the margin of a smallest example must go."""
        return self._claims.lead

    def scores(self, delta: Tensor, rows: Tensor | None = None) -> Scores:
        """Of the clean images plus `delta`, in whole grey levels: one query each."""
        chosen = self._begin(rows)
        images = self._perturbed(delta, chosen, is_rounded=True)
        logits = self.batch.logits.clone()
        whole = self._canvas.whole(images, chosen)
        for part, found in self._ask(lambda part: self._form(whole[part]), chosen):
            logits[chosen[part]] = found
        self._tally.queries += self._asked
        margin = self._note_images(logits, images, chosen, self._asked)
        self._note_response(logits[:, None], margin[:, None])
        return Scores(logits, margin)

    def probe(self, images: Tensor) -> Tensor:
        """Logits (N, Q, classes) of images (N, Q, H, W, C) that are no candidates: a query each.

        An image with too few queries left ends. One that gives NaN has the clean logits.
        """
        count = images.shape[1]
        self.stop(self.remaining < count, StopReason.BUDGET)
        chosen = self._begin(None)
        logits = self.batch.logits[:, None].repeat(1, count, 1)

        def ask(part: slice) -> Tensor:
            crops, rows = images[chosen[part]].flatten(0, 1), chosen[part].repeat_interleave(count)
            return self._form(self._canvas.whole(crops, rows))

        for part, found in self._ask(ask, chosen):
            own, found = chosen[part], found.view(-1, *logits.shape[1:]).to(logits)
            logits[own] = found.where(~found.isnan(), logits[own])
        self._tally.queries += count * self._asked
        margins = self.batch.criterion.margin(logits)
        self._note_response(logits, margins.where(self._asked[:, None], math.inf))
        return logits

    def forward(self, images: Tensor) -> Tensor:
        """Logits of any float images in grey levels, for another library's attack to follow.

        They belong to no row, so the active images share their cost, and none is a candidate.
        """
        logits = self._form(images)
        self._unshared_passes += len(images)
        each, self._unshared_passes = divmod(self._unshared_passes, int(self.active.sum()) or 1)
        self._tally.queries += each * self.active
        self._tally.has_responded |= (
            (logits.detach()[:, None] != self.batch.logits).any(2).all(1).any()
        )
        return logits

    def value_and_grad(
        self,
        delta: Tensor,
        loss: Callable[[Tensor], Tensor],
        rows: Tensor | None = None,
        *,
        is_rounded: bool = True,
        transform: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Evaluation:
        """`loss` maps logits (N, classes) to (N,). The gradient passes straight through rounding.

        Only a rounded image can be an example. `transform` gets some of the images and their rows,
        and gives what the model sees; an image that it alters is no example either.
        """
        self._require(self._attack.access == "gradients", 'gradients need access = "gradients"')
        chosen, batch = self._begin(rows), self.batch
        images = self._perturbed(delta, chosen, is_rounded)
        is_candidate = self._asked & is_rounded

        def descend(part: slice) -> Gradient:
            own = chosen[part]

            def loss_of(logits: Tensor, some: slice) -> Tensor:
                return loss(batch.logits.to(logits.dtype).index_copy(0, own[some], logits))[
                    own[some]
                ]

            def seen(inputs: Tensor, some: slice) -> Tensor:
                altered = inputs if transform is None else transform(inputs, own[some])
                is_candidate[own[some]] &= (altered == inputs).flatten(1).all(1)
                return self._canvas.whole(altered, own[some])

            is_plain = transform is None and self._access.region is None
            return self._form.value_and_grad(images[part], loss_of, None if is_plain else seen)

        logits, values = batch.logits.clone(), torch.full_like(self._tally.closest, math.inf)
        gradient = torch.zeros_like(batch.images, dtype=torch.float32)
        for part, found in self._ask(descend, chosen):
            own = chosen[part]
            logits[own], values[own], gradient[own] = (
                found.logits.to(logits),
                found.loss.to(values),
                found.gradient,
            )
        self._tally.gradients += self._asked
        if not self._is_sparse and not self._tally.has_responded[chosen].all():
            self._tally.has_responded |= gradient.abs().amax((1, 2, 3)) > 0
        margin = self._note_images(logits, images, chosen, is_candidate)
        return Evaluation(values.nan_to_num(math.inf, math.inf, -math.inf), margin, gradient)

    def scores_of_edits(self, base: Tensor | None, positions: Tensor, colours: Tensor) -> Scores:
        """Of candidates that each set a few pixels of a base image, by default the clean one.

        `base` is uint8 (N, H, W, C). `positions` is (N, Q), or (N, Q, pixels), and each is
        `row * width + column`; a negative one stands for no candidate. `colours` has C more.
        A candidate that sets one pixel goes through the cone.
        """
        if positions.ndim == 2:
            positions, colours = positions[..., None], colours[..., None, :]
        batch, wanted = self.batch, positions[..., 0] >= 0
        base = batch.images if base is None else base
        self._require(are_valid_edits(base, positions, colours, batch.images), _EDITS)
        chosen = self._begin(wanted.any(1))
        wanted &= self._asked[:, None]
        asked = wanted & (wanted.cumsum(1) <= self.remaining[:, None])
        colours = colours.byte()
        if self._disguise is not None:
            base, colours = self._disguise.images(base), self._disguise.colours(positions, colours)

        def edits_at(rows: Tensor, columns: Tensor) -> Edits:
            return Edits(base, rows, positions[rows, columns], colours[rows, columns])

        def score(part: slice) -> tuple[Tensor, Tensor, Tensor]:
            places, columns = asked[chosen[part]].nonzero().T
            rows = chosen[part][places]
            edits = self._canvas.whole_edits(edits_at(rows, columns))
            return rows, columns, self._access.scorer.score(edits, batch.criterion)

        def sizes() -> Tensor:
            places = positions.flatten(1)
            clean = colours_at(batch.images, places).view_as(colours)
            was, now = (c != clean for c in (colours_at(base, places).view_as(colours), colours))
            added = now.any(3).sum(2) - was.any(3).sum(2)
            return differing(base, batch.images).sum(1, keepdim=True) + added

        logits = batch.logits[:, None].repeat(1, positions.shape[1], 1)
        for _, (rows, columns, found) in self._ask(score, chosen):
            logits[rows, columns] = found.to(logits.dtype)
        asked &= self._asked[:, None]
        self._tally.queries += asked.sum(1)
        margin = self._note(logits, asked, asked, lambda *at: edits_at(*at).render(), sizes)
        self._note_response(logits, margin)
        self.stop((wanted != asked).any(1), StopReason.BUDGET)
        return Scores(logits, margin)

    def submit(self, delta: Tensor, rows: Tensor | None = None) -> None:
        """An attack's last candidates. They go straight to confirmation, and cost no query."""
        self._collect()
        if len(chosen := (self.active if rows is None else self.active & rows).nonzero()[:, 0]):
            if self.batch.threat_model.limit is None:  # an earlier claim may be smaller
                self._claims.settle(chosen)
            self._claims.confirm(chosen, self._perturbed(delta, chosen, is_rounded=True).byte())
            if self._attack.stops_at_success:
                self.active = self.active & ~self._claims.is_complete

    def record(self, values: Tensor) -> None:
        """Adds to the `history` of the images that the last call asked about."""
        self._tally.history.append(values.double().where(self._asked, math.nan))

    def stop(self, rows: Tensor, reason: StopReason) -> None:
        """Gives up on a mask of images, or is done with them."""
        if len(stopped := (rows & self.active).nonzero()[:, 0]):
            for row in stopped.tolist():
                self._searches[row].reason = reason
            self.active = self.active & ~rows

    def refill(self) -> Tensor:
        """Puts new images in the rows of those that have ended, and returns those rows.

        An attack whose images end at very different times calls it to keep its batches full.
        """
        self._collect()
        free = (~self._is_occupied).nonzero()[:, 0]
        if searches := list(islice(self._waiting, len(free))):
            self._load(free[: len(searches)], searches)
        return free[: len(searches)]

    def close(self) -> None:
        self.stop(self.active, StopReason.LAST_STEP)
        self._collect()

    def _load(self, rows: Tensor, searches: list[Search]) -> None:
        batch = self.batch
        for row, search in zip(rows.tolist(), searches, strict=True):
            self._searches[row], batch.hints[row] = search, self._canvas.cropped_hints(search.hints)
            if batch.shared:
                batch.shared[row] = search.shared

        def stacked(arrays: list[Any]) -> Tensor:
            return torch.from_numpy(np.stack(arrays)).to(rows.device)

        self._canvas.images[rows] = images = stacked([search.subject.clean for search in searches])
        batch.images[rows] = self._canvas.cropped(images)
        batch.logits[rows] = stacked([search.subject.logits for search in searches])
        batch.criterion[rows] = criterion_for(searches, batch.criterion.confidence, rows.device)
        facts = [(search.key, search.allowance or self.query_cap) for search in searches]
        batch.random.keys[rows], allowances = stacked(facts).T
        self.active, self._is_occupied[rows] = self.active.index_fill(0, rows, True), True
        self._claims.start(rows)
        if (unsaturated := self._access.unsaturated) is not None:
            for part, logits in self._ask(lambda part: unsaturated(images[part]), rows):
                batch.logits[rows[part]] = logits.to(batch.logits)
        self._tally.start(rows, allowances.clamp_max(self.query_cap))
        is_squashed = unsaturated is None and self._access.model.output != "logits"
        batch.is_rival_hidden[rows] = is_rival_hidden(batch.logits[rows], is_squashed)
        if self._is_sparse:
            self._access.scorer.load(rows, images, batch.logits[rows])
            if (limit := getattr(self._attack, "hide_below", None)) is not None:
                self._disguise = Disguise(batch.images, limit)

    def _begin(self, rows: Tensor | None) -> Tensor:
        """The rows that a call asks about."""
        wanted = self.active if rows is None else self.active & rows
        self.stop(wanted & (self.remaining <= 0), StopReason.BUDGET)
        self._collect()
        if not self.active.any():
            raise _AllEndedError
        self._asked = wanted & self.active
        chosen = self._asked.nonzero()[:, 0]
        self._idle_calls = 0 if len(chosen) else self._idle_calls + 1
        self._require(self._idle_calls < _MOST_IDLE_CALLS, "it keeps asking about no image at all")
        return chosen

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise InputError(f"the attack {self._attack.name} misuses its oracle: {problem}")

    def _perturbed(self, delta: Tensor, chosen: Tensor, is_rounded: bool) -> Tensor:
        images = self.batch.images
        if self._disguise is not None:
            delta = self._disguise.images((images + delta).byte()) - images.float()
        if len(chosen) < len(images):
            images, delta = images[chosen], delta[chosen]
        clean = images.float()
        if self._attack.access == "labels":
            delta = delta.round()
        elif is_rounded:
            delta = self.batch.threat_model.quantise(delta, clean)
        return clean.add_(delta).clamp_(0, 255)

    def _ask(self, call: Callable[[slice], Answer], chosen: Tensor) -> list[tuple[slice, Answer]]:
        """The answers for parts of `chosen`. An image on which the model fails ends there."""
        answers = []
        for part, answer in self._access.breaker.in_halves(call, len(chosen)):
            if isinstance(answer, ModelError):
                self._searches[row := int(chosen[part])].failure = model_failed(answer)
                self.active, self._asked[row] = (
                    self.active.index_fill(0, chosen[part], False),
                    False,
                )
            else:
                answers.append((part, answer))
        return answers

    def _note_images(
        self, logits: Tensor, images: Tensor, chosen: Tensor, is_candidate: Tensor
    ) -> Tensor:
        """`images` has a row for each of `chosen` alone."""

        def render(rows: Tensor, _: Tensor) -> Tensor:
            return images[torch.searchsorted(chosen, rows)].byte()

        def sizes() -> Tensor:
            distances = self.batch.threat_model.distance(self.batch.images[chosen], images)
            return distances.new_zeros(len(logits)).index_copy_(0, chosen, distances)[:, None]

        asked, are_candidates = self._asked[:, None], (is_candidate & self._asked)[:, None]
        return self._note(logits[:, None], asked, are_candidates, render, sizes)[:, 0]

    def _note(
        self, logits: Tensor, asked: Tensor, are_candidates: Tensor, render: Render,
        sizes: Callable[[], Tensor],
    ) -> Tensor:  # fmt: skip
        """The margins of candidates (N, Q). Those that seem to succeed become claims."""
        margins = self.batch.criterion.margin(logits)
        if (is_nan := margins.isnan()).any():
            self._tally.saw_nan |= is_nan.any(1)
            logits.copy_(self.batch.logits[:, None].where(is_nan[..., None], logits))
        margins = margins.where(asked & ~is_nan, math.inf)
        if self._attack.access == "labels":  # it finds the boundary from beyond its threat model
            are_candidates = are_candidates & (sizes() <= self.batch.threat_model.radius)
        claimed = margins.where(are_candidates, math.inf)
        self._tally.closest = self._tally.closest.minimum(claimed.amin(1))
        self._claims.keep_near_misses(claimed, render)
        if self._attack.stops_at_success:
            self._claims.confirm_first(logits, claimed, render)
            self.active = self.active & ~self._claims.is_complete
        else:
            self._claims.keep_best(claimed, render, sizes)
        self.active = self.active & ~self._claims.has_failed
        return margins

    def _note_response(self, logits: Tensor, margins: Tensor) -> None:
        """All that a decision-based search can learn from is an answer that meets its criterion."""
        if self._attack.access == "labels":
            self._tally.has_responded |= (margins < 0).any(1)
        else:
            self._tally.note_scores(logits, margins)

    def _collect(self) -> None:
        """Hands on the searches that have ended. Until the next call, their rows stay readable."""
        rows = (self._is_occupied & ~self.active).nonzero()[:, 0]
        ended = [self._searches[row] for row in rows.tolist()]
        if ended:
            self._claims.settle(rows)
            self._is_occupied[rows] = False
            self._tally.hand_over(rows, ended)
        spent = ((self._tally.caps - self.remaining) * self.active).sum()
        self._report(ended, float(spent) / self.query_cap)
