"""The check of the model and the data that comes before any attack."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.engine.movable import sits_on_its_cut, why_immovable
from pixelaudit.engine.prepare import Setup
from pixelaudit.engine.subjects import read_item
from pixelaudit.metrics.confusion import Confusion
from pixelaudit.oracle.confirmation import Judge
from pixelaudit.oracle.failures import CircuitBreaker

OVERRIDDEN = "The run went on although "
_OVERRIDE = "--allow-chance (allow_chance=True) goes on regardless"
_ROUND, _MOST_IMAGES, _MOST_UNLABELLED, _MOST_OF_A_CLASS = 16, 1000, 64, 20


def checked(setup: Setup, indices: Sequence[int], allow_chance: bool) -> Setup:
    """Stops a run whose figures would mean nothing. Its answers are kept for the run."""
    survey = _Survey(setup, indices)
    survey.run()
    problem = survey.confusion.problem()
    if not problem and survey.logits and len(survey.answers) < 2 and not allow_chance:
        problem = why_immovable(setup.model, survey.some_images or [setup.first])
    if problem and not allow_chance:
        raise InputError(f"{setup.model.name} {problem}. {_OVERRIDE}")
    notes = [f"{OVERRIDDEN}the model {problem}."] if problem else []
    return replace(setup, clean_logits=survey.logits, notes=[*setup.notes, *notes])


def require_movable(judge: Judge, images: Sequence[Pixels]) -> None:
    """For a model that is shown another's examples, which it would otherwise seem to resist."""
    answers = {judge.model.rule.best(logits) for logits in judge.logits(images)}
    if len(answers) == 1 and (problem := why_immovable(judge.model, images)):
        raise InputError(f"{judge.model.name} {problem}. {_OVERRIDE}")


class _Survey:
    """Classifies random images of every class, until more of them would decide nothing."""

    def __init__(self, setup: Setup, indices: Sequence[int]) -> None:
        self._setup, model = setup, setup.model
        self._judge = Judge(model)
        self._breaker = CircuitBreaker(model, setup.first)
        self._waiting: dict[int | None, list[int]] = {}
        # Labels that are only known once their image is read cannot guide the choice.
        label_of = setup.label_of if setup.dataset.labels is not None else None
        for index in np.random.default_rng(0).permutation(indices).tolist():
            self._waiting.setdefault(label_of and label_of(index), []).append(index)
        self._tried, self._shows_skill = 0, False
        self._misplaced: dict[int, int] = {}  # the usual answer of each class that is mostly wrong
        self.confusion = Confusion(setup.classes)
        self.logits: dict[int, Floats] = {}
        self.answers: set[bytes] = set()
        self.some_images: list[Pixels] = []

    def run(self) -> None:
        while labels := [label for label in self._waiting if self._needs_more(label)]:
            each = max(_ROUND // len(self._waiting), 1)
            chosen = []
            for label in labels:
                chosen += self._waiting[label][-each:]
                del self._waiting[label][-each:]
            chosen.sort()
            for start in range(0, len(chosen), _ROUND):
                self._classify(chosen[start : start + _ROUND])
            self._tried += len(chosen)
            self._shows_skill = self.confusion.shows_skill()
            usual = {label: self.confusion.usual_answer(label) for label in self.confusion.answers}
            self._misplaced = {label: answer for label, answer in usual.items() if answer != label}

    def _needs_more(self, label: int | None) -> bool:
        if not self._waiting[label]:
            return False
        if not self._setup.dataset.has_labels:
            return len(self.answers) < 2 and self._tried < _MOST_UNLABELLED
        is_settled = self._shows_skill and (len(self.answers) > 1 or len(self._waiting) == 1)
        if label is None:
            is_settled &= len(self.answers) > 1
            is_open = any(map(self._is_in_doubt, list(self.confusion.answers)))
            return (is_open or not is_settled) and self._tried < _MOST_IMAGES
        return self._is_in_doubt(label) or (not is_settled and self._tried < _MOST_IMAGES)

    def _is_in_doubt(self, label: int) -> bool:
        if label not in self.confusion.answers:
            return not self._tried
        # A class that takes another's images may have given its own away in turn.
        is_involved = label in self._misplaced or label in self._misplaced.values()
        return is_involved and self.confusion.answers[label].total() < _MOST_OF_A_CLASS

    def _classify(self, indices: Sequence[int]) -> None:
        items = [read_item(self._setup, index) for index in indices]
        readable = [(item.sample, item.clean) for item in items if item.clean is not None]
        images = [image for _, image in readable]
        answers = self._breaker.each(lambda part: self._judge.logits(images[part]), len(images))
        for (sample, image), logits in zip(readable, answers, strict=True):
            if isinstance(logits, ModelError) or not np.isfinite(logits).all():
                continue
            self.logits[sample.index] = logits
            rule = replace(self._setup.model.rule, top_k=1)
            chosen = rule.chosen(logits)
            for label in sample.details.get(
                "labels", () if sample.label is None else [sample.label]
            ):
                self.confusion.add(label, label if chosen[label] else rule.best(logits))
            if not sits_on_its_cut(self._setup.model, logits):
                self.answers.add(chosen.tobytes())
                self.some_images = [*self.some_images, image][:4]
