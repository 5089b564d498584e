"""Reads the images, and sorts out those that there is no point in attacking."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pixelaudit.attacks.base import Round
from pixelaudit.core.arrays import Floats, Ints, Pixels
from pixelaudit.core.errors import ModelError, UnreadableError
from pixelaudit.core.outcome import Outcome, Sample, Status, model_failed
from pixelaudit.core.resize import frame
from pixelaudit.core.rule import Rule
from pixelaudit.core.streams import image_digest
from pixelaudit.engine.prepare import Setup
from pixelaudit.oracle.confirmation import Judge
from pixelaudit.oracle.failures import CircuitBreaker
from pixelaudit.oracle.search import Subject


class Assignment(NamedTuple):
    """What a later round has for one image and one family of attacks."""

    attacks: list[str]  # those that are still to have the round
    hints: Ints | None
    lesson: str  # a digest of what decided it. A round is had again if that has changed


@dataclass(frozen=True)
class Revisit:
    """What a later round has for an image that is still standing."""

    round: Round
    images: int  # in the run that it learnt from
    earlier: Mapping[str, Outcome]  # which it replaces
    assignments: Mapping[str, Assignment]  # by family
    better: Collection[str]  # the names of the searches that outdid the first round


@dataclass(frozen=True)
class Item:
    """An image as the model gets it, or why there is none."""

    sample: Sample
    clean: Pixels | None
    problem: str = ""
    # The attacks that it has had. Those whose examples another budget may take have the outcome.
    done: Mapping[str, Outcome | None] = field(default_factory=dict)
    logits: Floats | None = None  # if the model has been asked already
    revisit: Revisit | None = None
    photo: Pixels | None = None  # at full size, for file attacks

    def error(self, reason: str) -> "Unattacked":
        return Unattacked(self.sample, Status.ERROR, reason, self.done)


@dataclass(frozen=True)
class Unattacked:
    sample: Sample
    status: Status
    reason: str
    done: Mapping[str, Outcome | None]

    def outcomes(self, attacks: Sequence[str]) -> list[Outcome]:
        left = (attack for attack in attacks if attack not in self.done)
        return [Outcome(self.sample, attack, self.status, reason=self.reason) for attack in left]


def read_item(setup: Setup, index: int, with_photo: bool = False) -> Item:
    sample = Sample(index, setup.dataset.names[index])
    try:
        sample = setup.labelling.describe(sample)
        photo = setup.dataset.read(index)
        clean = frame(photo, setup.model.framing)
        # An attacker may upload a grey photo in colour.
        photo = photo.repeat(3, 2) if with_photo and photo.shape[2] < clean.shape[2] else photo
        logits = setup.clean_logits.get(index)
        return Item(sample, clean, logits=logits, photo=photo if with_photo else None)
    except UnreadableError as error:
        return Item(sample, None, str(error))


def subjects(
    judge: Judge, breaker: CircuitBreaker, items: Sequence[Item]
) -> list[Subject | Unattacked]:
    rule = judge.model.rule
    unknown = [item.clean for item in items if item.clean is not None and item.logits is None]
    answers = iter(breaker.each(lambda part: judge.logits(unknown[part]), len(unknown)))
    return [
        item.error(item.problem)
        if item.clean is None
        else as_subject(item, next(answers) if item.logits is None else item.logits, rule)
        for item in items
    ]


def as_subject(item: Item, logits: Floats | ModelError, rule: Rule) -> Subject | Unattacked:
    assert item.clean is not None
    if isinstance(logits, ModelError):
        return item.error(model_failed(logits))
    if not np.isfinite(logits).all():
        return item.error("the model returned NaN or infinity")
    sample = answered(replace(item.sample, digest=image_digest(item.clean)), logits, rule)
    if item.revisit is not None:  # a random model's first answer stands
        return Subject(next(iter(item.revisit.earlier.values())).sample, item.clean, logits, rule)
    subject = Subject(sample, item.clean, logits, rule)
    is_right = bool(subject.rivals) if rule.is_multi_label else sample.prediction == sample.label
    return subject if is_right else Unattacked(sample, Status.ALREADY_WRONG, "", item.done)


def answered(sample: Sample, logits: Floats, rule: Rule) -> Sample:
    """Without labels, the model's own answer stands in for them."""
    if rule.is_multi_label:
        found = np.flatnonzero(rule.chosen(logits)).tolist()
        details = {"labels": found, **sample.details, "found": found}
        sample = replace(sample, label=len(logits), details=details)
    elif sample.label is None:
        sample = replace(sample, label=rule.best(logits))
    answer = rule.answer(logits, sample)
    return replace(sample, prediction=answer, confidence=rule.confidence(logits, answer))
