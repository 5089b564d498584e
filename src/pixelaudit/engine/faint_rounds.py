"""Runs the faint attacks on a block of images, and turns what they found into outcomes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from pixelaudit.attacks.faint.base import BoundedAttack, FaintAttack
from pixelaudit.core.goal import Goal
from pixelaudit.core.outcome import NAN_SCORES, NO_GRADIENT, OWN_TARGET, Outcome, Status
from pixelaudit.engine.cohort import Cohort, Pursuit
from pixelaudit.engine.job import Subject, overall_goal, wrong_classes
from pixelaudit.engine.scheduler import Round
from pixelaudit.engine.sight import Sight
from pixelaudit.engine.subjects import Unattacked


def faint_rounds(
    sight: Sight, attacks: Sequence[FaintAttack], block: Sequence[Subject | Unattacked], seed: int
) -> Iterator[Round]:
    """Attacks that differ only in `eps` run from the smallest up, and hand their examples on."""
    subjects = [subject for subject in block if isinstance(subject, Subject)]
    yield Round([s.outcome(str(a)) for s in block if isinstance(s, Unattacked) for a in attacks])
    found: dict[Any, Pursuit] = {}
    for attack in sorted(attacks, key=lambda attack: attack.budget.limit or 0):
        ladder = _ladder(attack)
        hands_on = sum(_ladder(other) == ladder for other in attacks) > 1
        # With `target=all` a block holds many pursuits, so it is worked through in groups.
        per_image = len(subjects[0].logits) - 1 if subjects and attack.target == "all" else 1
        step = max(sight.cohort_size // per_image, 1)
        for start in range(0, len(subjects), step):
            group = [
                (subject, _pursuits(sight, attack, subject, seed))
                for subject in subjects[start : start + step]
            ]
            waiting = []
            for subject, pursuits in group:
                for place, pursuit in enumerate(pursuits):
                    key = ladder, subject.sample.index, pursuit.goal
                    if key in found and found[key].example is not None:
                        pursuits[place] = replace(
                            found[key], queries=0, gradients=0, is_inherited=True
                        )
                    elif pursuit.goal.target != pursuit.goal.label:
                        waiting.append(pursuit)
                        if hands_on:
                            found[key] = pursuit
            for share in _pursue(sight, attack, waiting, seed):
                yield Round([], share * len(group))
            yield Round([_outcome(attack, *pair) for pair in group])


def _ladder(attack: FaintAttack) -> str:
    """The same for attacks that may share their examples."""
    if isinstance(attack, BoundedAttack) and attack.reuses_smaller_budgets:
        return f"{attack.name}{attack.model_dump(exclude={'eps'})}"
    return str(attack)


def _pursuits(sight: Sight, attack: FaintAttack, subject: Subject, seed: int) -> list[Pursuit]:
    goal = overall_goal(sight.judge.model, attack, subject, seed)
    if attack.target == "all":
        return [Pursuit(subject, Goal(goal.label, target)) for target in wrong_classes(subject)]
    return [Pursuit(subject, goal)]


@torch.inference_mode(False)
def _pursue(
    sight: Sight, attack: FaintAttack, pursuits: list[Pursuit], seed: int
) -> Iterator[float]:
    for start in range(0, len(pursuits), sight.cohort_size):
        part = pursuits[start : start + sight.cohort_size]
        for share in Cohort(attack, part, sight.eye_for(attack), sight.judge, seed).run():
            yield (start + share * len(part)) / len(pursuits)


def _outcome(attack: FaintAttack, subject: Subject, pursuits: list[Pursuit]) -> Outcome:
    goal = pursuits[0].goal
    fooled = [pursuit for pursuit in pursuits if pursuit.example is not None]
    examples = [pursuit.example for pursuit in pursuits if pursuit.example is not None]
    examples.sort(key=lambda e: (getattr(e.size, attack.budget.norm), -e.confidence))
    is_blind = not any(pursuit.has_responded for pursuit in pursuits)
    margin = min(pursuit.margin for pursuit in pursuits)
    if goal.target == goal.label:
        status, reason = Status.SKIPPED, OWN_TARGET
        margin = float(goal.margin(subject.logits))
    elif fooled and all(pursuit.is_inherited for pursuit in fooled):
        status, reason = Status.FOOLED, "smaller budget"
    elif fooled:
        is_short = any(pursuit.lead < attack.wanted_lead for pursuit in fooled)
        status, reason = Status.FOOLED, "less confident" if is_short else "fooled"
    elif any(pursuit.saw_nan for pursuit in pursuits):
        status, reason = Status.ERROR, NAN_SCORES
    elif is_blind and any(pursuit.gradients for pursuit in pursuits):
        status, reason = Status.ERROR, NO_GRADIENT
    else:
        status, reason = Status.NOT_FOUND, "no response" if is_blind else "last step"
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
