"""Decision rules: how a model's logits become its answer."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Floats
from pixelaudit.core.logits import softmax
from pixelaudit.core.outcome import Sample

# In logits. A probability that equals its threshold is not above it, whatever the rounding.
_ON_THE_THRESHOLD = 2e-6


@dataclass(frozen=True)
class Rule:
    """By default the first of the highest scores is the answer.

    An answer is a number that equals the image's label exactly if it is right. With `top_k`, it is
    the label if that is among the first k. With several labels, it is one that is wrong; the number
    after the last label says that none is, and is each image's own `label`.
    """

    thresholds: tuple[
        float, ...
    ] = ()  # probabilities: for the second of two classes, or each label
    top_k: int = 1
    is_multi_label: bool = False
    watched: tuple[int, ...] = ()  # if any, the only error is to miss one of these labels

    @property
    def gives_one_class(self) -> bool:
        return self.top_k == 1 and not self.is_multi_label

    @property
    def is_argmax(self) -> bool:
        return self.gives_one_class and not self.thresholds

    @cached_property
    def offsets(self) -> Floats | None:
        """The thresholds, as logits to subtract."""
        if not self.thresholds:
            return None
        odds = np.divide(self.thresholds, np.subtract(1, self.thresholds))
        offsets = np.log(odds) + _ON_THE_THRESHOLD * np.maximum(np.abs(np.log(odds)), 1)
        return np.asarray(offsets if self.is_multi_label else [0, *offsets], np.float32)

    def shifted(self, logits: Floats) -> Floats:
        return logits if self.offsets is None else logits - self.offsets

    def best(self, logits: Floats) -> int:
        """The answer, if the rule gives one class."""
        return int(self.shifted(logits).argmax())

    def answer(self, logits: Floats, sample: Sample, target: int | None = None) -> int:
        """Of several labels that are wrong it is `target`, or else the one furthest wrong."""
        if self.is_multi_label:
            errors = self.errors(logits, sample)
            if target is not None and errors[target] > 0:
                return target
            return int(errors.argmax()) if errors.max() > 0 else len(logits)
        if self.top_k > 1 and sample.label is not None and self.chosen(logits)[sample.label]:
            return sample.label
        return self.best(logits)

    def chosen(self, logits: Floats) -> NDArray[np.bool_]:
        """For each class, whether the model names it. It takes any number of rows."""
        shifted = self.shifted(logits)
        if self.is_multi_label:
            return shifted > 0
        return np.argsort(-shifted, kind="stable").argsort() < self.top_k

    def signs(self, sample: Sample) -> Floats:
        """For each label: 1 if to find it is an error, -1 if to miss it is, and 0 if neither."""
        labels = np.arange(len(self.thresholds))
        is_present = np.isin(labels, sample.details["labels"])
        if self.watched:
            return -(is_present & np.isin(labels, self.watched)).astype(np.float32)
        return np.where(is_present, -1, 1).astype(np.float32)

    def errors(self, logits: Floats, sample: Sample) -> Floats:
        """By how many logits each label is wrong."""
        return self.shifted(logits) * self.signs(sample)

    def closeness(self, logits: Floats) -> Floats:
        """For rows of logits: the change that would alter the answer, as a share of the scores."""
        shifted = self.shifted(logits)
        if self.is_multi_label:
            return np.asarray(np.abs(shifted).min(1) / np.maximum(np.abs(logits).max(1), 1))
        highest = -np.partition(-shifted, range(self.top_k + 1), axis=1)[:, : self.top_k + 1]
        gaps = np.minimum(highest[:, 0] - highest[:, 1], highest[:, -2] - highest[:, -1])
        return np.asarray(gaps / np.maximum(np.abs(highest[:, 0]), 1))

    def confidence(self, logits: Floats, answer: int) -> float:
        """The model's own probability for an answer. For a label, that it is there or is not."""
        if not self.is_multi_label:
            return float(softmax(logits)[answer])
        present = softmax(np.stack([np.zeros_like(logits), logits], 1))[:, 1]
        each = np.where(self.chosen(logits), present, 1 - present)
        return float(each[answer] if answer < len(each) else each.min())

    def in_words(self, second_class: str) -> str:
        if self.top_k > 1:
            return f"An answer is right if the label is among the {self.top_k} highest scores."
        if not self.is_multi_label:
            return (
                f"The answer is {second_class} if its probability is above {self.thresholds[0]:g}."
            )
        shown = dict.fromkeys(f"{threshold:g}" for threshold in self.thresholds)
        above = "its threshold" if len(shown) > 1 else next(iter(shown))
        return f"A label is found if its probability is above {above}."
