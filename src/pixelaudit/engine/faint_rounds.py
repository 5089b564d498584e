"""Runs the faint attacks on a shard of images, and turns what they found into outcomes."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from pixelaudit.attacks.faint.base import FaintAttack
from pixelaudit.core.errors import ModelError, one_line
from pixelaudit.core.goal import Goal
from pixelaudit.core.outcome import (
    LESS_CONFIDENT,
    NAN_SCORES,
    NO_GRADIENT,
    NO_RESPONSE,
    OWN_TARGET,
    SMALLER_BUDGET,
    Outcome,
    Status,
    model_failed,
)
from pixelaudit.core.room import is_out_of_memory
from pixelaudit.engine.cohort import Cohort, Pursuit
from pixelaudit.engine.failures import Watch
from pixelaudit.engine.scheduler import Round
from pixelaudit.engine.sight import Sight
from pixelaudit.engine.subjects import Subject, overall_goal, wrong_classes


class FaintRounds:
    def __init__(
        self, sight: Sight, attacks: Sequence[FaintAttack], watch: Watch, seed: int
    ) -> None:
        self._sight, self._watch, self._seed = sight, watch, seed
        self._attacks = sorted(attacks, key=lambda attack: attack.threat_model.limit or 0)
        self._rungs = Counter(attack.ladder for attack in attacks)

    def run(self, subjects: Sequence[Subject]) -> Iterator[Round]:
        """Attacks that differ only in `eps` run from the smallest up, and hand examples on."""
        found: dict[tuple[str, int], Outcome] = {}
        for attack in self._attacks:
            text, ladder = str(attack), attack.ladder
            # With `target=all` a shard holds many pursuits, so it is worked through in groups.
            per_image = len(subjects[0].logits) - 1 if subjects and attack.target == "all" else 1
            step = max(self._sight.cohort_size // per_image, 1)
            for start in range(0, len(subjects), step):
                part = subjects[start : start + step]
                group = [
                    self._pursuits(attack, subject, found.get((ladder, subject.sample.index)))
                    for subject in part
                    if text not in subject.done
                ]
                waiting = [p for pursuits in group for p in pursuits if _needs_search(p)]
                for share in self._pursue(attack, waiting, self._sight.cohort_size):
                    yield Round([], share * len(group))
                outcomes = [_outcome(attack, pursuits) for pursuits in group]
                if self._rungs[ladder] > 1:
                    known = [*outcomes, *(subject.done.get(text) for subject in part)]
                    found |= {(ladder, o.index): o for o in known if o and o.examples}
                yield Round(outcomes)

    def _pursuits(
        self, attack: FaintAttack, subject: Subject, smaller: Outcome | None
    ) -> list[Pursuit]:
        goals = [overall_goal(self._sight.judge.model, attack, subject, self._seed)]
        if attack.target == "all":
            goals = [Goal(goals[0].label, target) for target in wrong_classes(subject)]
        pursuits = {goal.target: Pursuit(subject, goal) for goal in goals}
        if smaller is not None:
            for example in smaller.examples:
                heir = pursuits[None if attack.target is None else example.prediction]
                heir.example, heir.margin, heir.is_inherited = example, smaller.margin or 0, True
        return list(pursuits.values())

    @torch.inference_mode(False)
    def _pursue(self, attack: FaintAttack, pursuits: list[Pursuit], size: int) -> Iterator[float]:
        """In cohorts of `size`. One that fails starts again in halves."""
        eye, judge = self._sight.eye_for(attack), self._sight.judge
        for start in range(0, len(pursuits), size):
            part = pursuits[start : start + size]
            try:
                for share in Cohort(attack, part, eye, judge, self._seed).run():
                    yield (start + share * len(part)) / len(pursuits)
                continue
            except Exception as error:
                if not isinstance(error, ModelError) and not is_out_of_memory(error):
                    raise
                failure = model_failed(ModelError(one_line(error)))
            self._watch.note_failure()
            for pursuit in part:
                pursuit.start_again(failure if len(part) == 1 else "")
            if len(part) > 1:
                for share in self._pursue(attack, part, -(-len(part) // 2)):
                    yield (start + share * len(part)) / len(pursuits)


def _needs_search(pursuit: Pursuit) -> bool:
    return not pursuit.is_inherited and pursuit.goal.target != pursuit.goal.label


def _outcome(attack: FaintAttack, pursuits: list[Pursuit]) -> Outcome:
    subject, goal = pursuits[0].subject, pursuits[0].goal
    fooled = [pursuit for pursuit in pursuits if pursuit.example is not None]
    examples = [pursuit.example for pursuit in pursuits if pursuit.example is not None]
    examples.sort(key=lambda e: (getattr(e.size, attack.threat_model.norm), -e.confidence))
    is_blind = not any(pursuit.has_responded for pursuit in pursuits)
    margin = min(pursuit.margin for pursuit in pursuits)
    if goal.target == goal.label:
        status, reason = Status.SKIPPED, OWN_TARGET
        margin = float(goal.margin(subject.logits))
    elif failure := max(pursuit.failure for pursuit in pursuits):
        status, reason, examples = Status.ERROR, failure, []
    elif fooled and all(pursuit.is_inherited for pursuit in fooled):
        status, reason = Status.FOOLED, SMALLER_BUDGET
    elif fooled:
        is_short = any(pursuit.lead < attack.wanted_lead for pursuit in fooled)
        status, reason = Status.FOOLED, LESS_CONFIDENT if is_short else "fooled"
    elif any(pursuit.saw_nan for pursuit in pursuits):
        status, reason = Status.ERROR, NAN_SCORES
    elif is_blind and any(pursuit.gradients for pursuit in pursuits):
        status, reason = Status.ERROR, NO_GRADIENT
    else:
        status, reason = Status.NOT_FOUND, NO_RESPONSE if is_blind else "last step"
    return Outcome(
        subject.sample,
        str(attack),
        status,
        queries=sum(pursuit.queries for pursuit in pursuits),
        gradients=sum(pursuit.gradients for pursuit in pursuits),
        target=None if attack.target == "all" else goal.target,
        margin=margin,
        reason=reason,
        examples=tuple(examples),
    )
