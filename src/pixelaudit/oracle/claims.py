"""Candidates that seem to succeed, and their confirmation. An attack never grades itself."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.core.outcome import Example, model_failed
from pixelaudit.core.threat import L0, Norms
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.canvas import Canvas
from pixelaudit.oracle.confirmation import Judge
from pixelaudit.oracle.failures import CircuitBreaker
from pixelaudit.oracle.search import Search

Render = Callable[[Tensor, Tensor], Tensor]  # from rows and columns of candidates to their images

# If the model rejects a call's best few successes, it is unlikely to accept the rest.
_MOST_REJECTIONS = 3
# The smallest examples lie on the boundary. They must clear it by this share of the clean margin,
# so that another machine's rounding agrees. A saturated model's margin is unbounded.
_CLEARANCE, _LARGEST_MARGIN = 1e-4, 100
# Ranks: a margin breaks ties between sizes, and any size beats a lack of confidence.
_TIE_BREAK, _UNCONFIDENT = 1e-9, 1e9
_HUGE = 1e30  # stands for an infinite logit


class Claims:
    """`searches` and `batch` are the oracle's own, with a row for each image."""

    def __init__(
        self, searches: Sequence[Search], batch: Batch, canvas: Canvas, judge: Judge,
        breaker: CircuitBreaker, confidence: float,
    ) -> None:  # fmt: skip
        self._searches, self._batch, self._judge, self._breaker = searches, batch, judge, breaker
        self._canvas, self._confidence = canvas, confidence
        self.has_failed = batch.images.new_zeros(len(batch), dtype=torch.bool)
        self.is_complete = self.has_failed.clone()
        self._reached = torch.zeros_like(batch.logits, dtype=torch.bool)
        # For a search that goes on: its best claim and the one before, and how many are unasked.
        self._rank = torch.full_like(self.has_failed, math.inf, dtype=torch.float64)
        self._unasked = torch.zeros_like(self.has_failed, dtype=torch.long)
        self._best = self._spare = batch.images[:0]
        self._near_misses: dict[int, tuple[float, Tensor]] = {}  # by row, with their margins

    def start(self, rows: Tensor) -> None:
        self.has_failed[rows] = self.is_complete[rows] = False
        self._rank[rows], self._unasked[rows] = math.inf, 0
        if self._takes_any_class:
            self._note_reached(rows)

    @property
    def _takes_any_class(self) -> bool:
        return self._searches[0].reached is not None

    @property
    def lead(self) -> Tensor:
        """How far below zero the margin of a smallest example must go."""
        return self._confidence + self._clearance

    @property
    def _clearance(self) -> Tensor:
        batch = self._batch
        share = 0 if isinstance(batch.threat_model, L0) else _CLEARANCE
        return share * batch.criterion.margin(batch.logits).clamp_max(_LARGEST_MARGIN)

    def confirm_first(self, logits: Tensor, margins: Tensor, render: Render) -> None:
        """Confirms the best candidate of (N, Q) that it can; with `target=all`, for each class."""
        answers = logits.argmax(2) if self._takes_any_class else None
        untried = margins < (0 if answers is None else math.inf)
        rejections = torch.zeros_like(self._unasked)
        while True:
            if answers is not None:
                untried &= ~self._reached.gather(1, answers)
            is_open = (
                ~self.has_failed if answers is not None else ~self.has_failed & ~self.is_complete
            )
            rows = (untried.any(1) & is_open & (rejections < _MOST_REJECTIONS)).nonzero()[:, 0]
            if not len(rows):
                return
            columns = margins.where(untried, math.inf)[rows].argmin(1)
            untried[rows, columns] = False
            rejections[rows] += ~self.confirm(rows, render(rows, columns))

    def keep_best(self, margins: Tensor, render: Render, sizes: Callable[[], Tensor]) -> None:
        """The first success is confirmed at once, so that a search is sure of one example."""
        if not (margins < 0).any():
            return
        ranks = margins.double()
        if self._batch.threat_model.limit is None:
            by_size = sizes() + _TIE_BREAK * ranks.tanh()
            ranks = by_size.where(margins < -self.lead[:, None], _UNCONFIDENT + ranks)
            ranks = ranks.where((margins < -self._clearance[:, None]) & (by_size > 0.5), math.inf)
        ranks, columns = ranks.where(margins < 0, math.inf).min(1)
        rows = (ranks < self._rank).nonzero()[:, 0]
        if not len(self._best):
            self._best, self._spare = self._batch.images.clone(), self._batch.images.clone()
        self._spare[rows], self._best[rows] = self._best[rows], render(rows, columns[rows])
        self._rank[rows] = ranks[rows]
        self._unasked[rows] += 1
        # An Lp attack's margin keeps growing, so its best claim is also its safest.
        is_growing = self._batch.threat_model.limit and not isinstance(self._batch.threat_model, L0)
        if not is_growing and len(first := rows[~self.is_complete[rows]]):
            self._unasked[first] = 0
            # A claim that the model rejects must not bar those that come after it.
            self._rank[first[~self.confirm(first, self._best[first])]] = math.inf

    def keep_near_misses(self, margins: Tensor, render: Render) -> None:
        """A judge other than the model may be fooled where the model is not."""
        if not self._judge.may_overrule:
            return
        closest, columns = margins.where(margins >= 0, math.inf).min(1)
        for row, margin in enumerate(closest.tolist()):
            if margin < self._near_misses.get(row, (math.inf,))[0]:
                self._near_misses[row] = margin, render(columns.new_tensor([row]), columns[[row]])

    def settle(self, rows: Tensor) -> None:
        """Confirms the best claims of searches that have ended."""
        for needed, images in enumerate((self._best, self._spare) if len(self._best) else (), 1):
            if len(due := rows[self._unasked[rows] >= needed]):
                self.confirm(due, images[due])
        for row in self._near_misses.keys() & rows.tolist() if self._near_misses else ():
            _, image = self._near_misses.pop(row)
            if not self._searches[row].examples and not self._searches[row].failure:
                self.confirm(rows.new_tensor([row]), image)

    def confirm(self, rows: Tensor, images: Tensor) -> Tensor:
        """Which of these 8-bit images are examples. A search keeps its latest, or its smallest."""
        searches = [self._searches[row] for row in rows.tolist()]
        pixels = self._canvas.whole(images, rows).numpy(force=True)

        def ask(part: slice) -> list[Floats]:
            own = searches[part]
            found = self._judge.logits_of_claims(
                list(pixels[part]), lambda i, logits: own[i].wants(own[i].answer_to(logits))
            )
            return [np.nan_to_num(row, nan=np.nan, posinf=_HUGE, neginf=-_HUGE) for row in found]

        answers = self._breaker.each(ask, len(searches))
        table = [
            search.subject.logits if isinstance(answer, ModelError) else answer
            for search, answer in zip(searches, answers, strict=True)
        ]
        margins = self._batch.criterion[rows].margin(
            torch.from_numpy(np.stack(table)).to(rows.device)
        )
        facts = []
        for search, image, answer, margin in zip(
            searches, pixels, answers, margins.tolist(), strict=True
        ):
            is_example = self._record(search, image, answer, margin)
            facts.append((is_example, search.is_complete, bool(search.failure)))
        columns = self.has_failed.new_tensor(facts).unbind(1)
        are_examples, self.is_complete[rows], self.has_failed[rows] = columns
        self._unasked[rows] *= ~are_examples
        if self._takes_any_class:
            self._note_reached(rows)
        return are_examples

    def _record(
        self, search: Search, image: Pixels, logits: Floats | ModelError, margin: float
    ) -> bool:
        if isinstance(logits, ModelError):
            search.failure = model_failed(logits)
            return False
        if np.isnan(logits).any():
            search.saw_nan = True
            return False
        answer, clean = search.answer_to(logits), search.subject.clean
        is_confident = margin < 0 or not self._batch.criterion.confidence
        norms = Norms.between(clean, image) if search.wants(answer) and is_confident else None
        threat = self._batch.threat_model
        if norms is None or not norms.pixels or not threat.admits(norms):
            search.was_too_large |= norms is not None and not threat.admits(norms)
            search.margin = min(search.margin, max(margin, 0))
            return False
        kept = search.examples.get(search.target)
        is_settled = kept is not None and threat.limit is None and search.lead >= self._confidence
        if kept and is_settled and getattr(kept.size, threat.norm) < getattr(norms, threat.norm):
            return True
        example = Example(
            answer, search.subject.rule.confidence(logits, answer), norms, image.copy(), clean
        )
        search.examples[search.target if search.reached is None else answer] = example
        if search.reached is not None:
            margin = float(logits[search.subject.label] - logits[answer])
        search.margin, search.lead = min(search.margin, margin), -margin
        return True

    def _note_reached(self, rows: Tensor) -> None:
        table = np.zeros((len(rows), self._reached.shape[1]), bool)
        for reached, row in zip(table, rows.tolist(), strict=True):
            search = self._searches[row]
            reached[[*(search.reached or ()), *search.examples]] = True
        self._reached[rows] = torch.from_numpy(table).to(rows.device)
