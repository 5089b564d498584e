"""One attack on one image: its targets, its budget and its best examples."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pixelaudit.attacks.base import Attack, PixelAttack, Step, Task
from pixelaudit.core.arrays import Floats
from pixelaudit.core.asks import SlopeAt
from pixelaudit.core.edits import Candidates, Edit, apply_edit, colour_at
from pixelaudit.core.errors import ModelError
from pixelaudit.core.goal import Goal
from pixelaudit.core.outcome import (
    NAN_SCORES,
    NO_RESPONSE,
    OWN_TARGET,
    Example,
    Outcome,
    Status,
    model_failed,
)
from pixelaudit.core.streams import stream
from pixelaudit.defences.isolation import Disguise
from pixelaudit.engine.subjects import Subject, overall_goal, wrong_classes
from pixelaudit.engine.verify import Claim, Judge
from pixelaudit.models import Model

# If the model rejects an ask's best few successes, it is unlikely to accept the rest.
_CLAIMS_PER_ASK = 3


class _Success(NamedTuple):
    pixels: int
    loss: float
    edit: Edit


class _BadScoresError(Exception):
    pass


def searches_per_image(attack: Attack, classes: int) -> int:
    is_shared = isinstance(attack, PixelAttack) and attack.ignores_scores
    return classes - 1 if attack.target == "all" and not is_shared else 1


class Job:
    """`run` yields the search's asks, cut to the budget, and returns the outcome."""

    def __init__(self, model: Model, attack: PixelAttack, subject: Subject, seed: int) -> None:
        self.model, self.attack, self.subject = model, attack, subject
        self.queries = self.gradients = 0
        self._others = wrong_classes(subject)
        self._all_targets = attack.target == "all"
        self._rng = stream(seed, subject.sample.digest or "", f"{attack.name}/{attack.max_pixels}")
        self._overall = self.goal = overall_goal(model, attack, subject, seed)
        searches = searches_per_image(attack, len(subject.logits))
        self._most_queries = attack.query_cap(subject.clean.shape) * searches
        self._margin = float(self.goal.margin(subject.logits))
        self._claims: dict[Goal, list[_Success]] = defaultdict(list)
        self._examples: dict[Goal, Example] = {}
        self._history: list[float] = []
        self._has_responded = False
        limit = attack.hide_below
        self._disguise = None if limit is None else Disguise(subject.clean, limit)

    @property
    def share_spent(self) -> float:
        return self.queries / self._most_queries

    def run(self) -> Step[Outcome]:
        if self.goal.target == self.goal.label:
            return self._outcome(Status.SKIPPED, OWN_TARGET)
        goals = [self.goal]
        if self._all_targets and not self.attack.ignores_scores:
            goals = [Goal(self.goal.label, target) for target in self._others]
        shared: dict[str, Any] = {}
        reason = "fooled"
        try:
            for goal in goals:
                if goal not in self._examples:
                    reason = yield from self._pursue(goal, shared)
        except _BadScoresError:
            if not self._examples:
                return self._outcome(Status.ERROR, NAN_SCORES)
        self._settle()
        if self._examples:
            return self._outcome(
                Status.FOOLED, "fooled" if self.attack.stops_at_success else reason
            )
        return self._outcome(Status.NOT_FOUND, reason if self._has_responded else NO_RESPONSE)

    def failure(self, error: ModelError) -> Outcome:
        return replace(self._outcome(Status.ERROR, model_failed(error)), examples=())

    def _pursue(self, goal: Goal, shared: dict[str, Any]) -> Step[str]:
        self.goal, subject = goal, self.subject
        cap = self.attack.query_cap(subject.clean.shape)
        self._history = []
        task = Task(subject.clean, subject.logits, goal, cap, self._rng, self._history, shared)
        search, answer, left = self.attack.search(task), None, cap
        while True:
            try:
                # Told even its last answer, a search can finish its history.
                ask = search.send(answer)
            except StopIteration as stop:
                return "fooled" if self._is_done(goal) else str(stop.value)
            if self._is_done(goal) or left == 0:
                break
            if isinstance(ask, SlopeAt):
                if self._disguise:
                    ask = SlopeAt(
                        self._disguise(Candidates.of(ask.edit, subject.clean)).base, ask.goal
                    )
                answer = yield ask
                self.gradients += 1
                self._note(Candidates.of(ask.edit, subject.clean), answer.logits[None])
                continue
            allowed = self._disguise(ask[:left]) if self._disguise else ask[:left]
            answer = yield allowed
            left -= len(allowed)
            self.queries += len(allowed)
            self._note(allowed, answer)
            if len(allowed) < len(ask):
                break
        return "fooled" if self._is_done(goal) else "budget"

    def _is_done(self, goal: Goal) -> bool:
        if self._all_targets and goal.target is None:
            return len(self._examples) == len(self._others)
        return goal in self._examples

    def _note(self, candidates: Candidates, logits: Floats) -> None:
        """Keep the candidates that seem to succeed, as claims for the verifier."""
        margins = self._overall.margin(logits)
        if np.isnan(margins).any():
            raise _BadScoresError
        self._has_responded = self._has_responded or bool((logits != self.subject.logits).any())
        self._margin = min(self._margin, float(margins.min()))
        winners = np.flatnonzero(margins < 0)
        if not len(winners):
            return
        predictions = logits[winners].argmax(axis=1)
        for prediction in np.unique(predictions).tolist():
            goal = Goal(self.goal.label, prediction) if self._all_targets else self._overall
            if goal not in self._examples:
                rows = winners[predictions == prediction]
                self._claim(goal, candidates[rows], self.attack.loss(goal, logits[rows]))
        if self.attack.stops_at_success:
            self._settle()

    def _claim(self, goal: Goal, candidates: Candidates, losses: Floats) -> None:
        claims = self._claims[goal]
        wants_fewest = self.attack.max_pixels is None
        for row in np.argsort(losses, kind="stable")[: None if wants_fewest else _CLAIMS_PER_ASK]:
            edit = candidates.edit(row)
            pixels = self._changed(edit) if wants_fewest else 0
            claims.append(_Success(pixels, float(losses[row]), edit))
        claims.sort(key=lambda claim: claim[:2])
        del claims[_CLAIMS_PER_ASK * (1 if self.attack.stops_at_success else 8) :]

    def _changed(self, edit: Edit) -> int:
        return sum(colour != colour_at(self.subject.clean, p) for p, colour in edit.items())

    def _settle(self) -> None:
        judge, clean = Judge(self.model), self.subject.clean
        for goal, claims in self._claims.items():
            for claim in claims:
                image = apply_edit(clean, claim.edit)
                [(example, _)] = judge.verify([Claim(clean, image, goal)], self.attack.threat_model)
                if example is not None:
                    self._examples[goal] = example
                    break
        self._claims.clear()

    def _outcome(self, status: Status, reason: str) -> Outcome:
        examples = sorted(self._examples.values(), key=lambda e: (e.size.pixels, -e.confidence))
        return Outcome(
            sample=self.subject.sample,
            attack=str(self.attack),
            status=status,
            queries=self.queries,
            gradients=self.gradients,
            target=self._overall.target,
            margin=self._margin,
            reason=reason,
            examples=tuple(examples),
            history=tuple(self._history),
        )
