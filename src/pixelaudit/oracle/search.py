"""One attack on one image, for one criterion, and what came of it."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Floats, Ints, Pixels
from pixelaudit.core.outcome import Example, Sample
from pixelaudit.core.rule import Rule
from pixelaudit.core.threat import TINY

# If the first share of a search's queries gave the same score as the one before, it had nothing to
# guide it. Coarse scores also hide small changes, so they leave it half blind from the second on.
_DEAD, _FLAT = 0.99, 1 / 3
_NEAREST_LABELS = 16


@dataclass(frozen=True)
class Subject:
    """An image that the model gets right; with several labels, at least in part."""

    sample: Sample
    clean: Pixels
    logits: Floats
    rule: Rule = field(default_factory=Rule)

    @cached_property
    def rivals(self) -> list[int]:
        """What an attack can aim at, nearest first: other classes, or labels that are right."""
        if not self.rule.is_multi_label:
            order = np.argsort(-self.rule.shifted(self.logits), kind="stable")
            return [int(other) for other in order if other != self.label]
        errors = self.rule.errors(self.logits, self.sample)
        return [int(label) for label in np.argsort(-errors, kind="stable") if errors[label] < 0]

    @cached_property
    def labels_to_focus_on(self) -> list[int]:
        """Labels move independently, so one that is far from its threshold may be the easiest."""
        if not self.rule.is_multi_label or len(self.rivals) < 2:
            return []
        present = [label for label in self.rivals if label in self.sample.details["labels"]]
        return list(dict.fromkeys([*self.rivals[:_NEAREST_LABELS], *present]))

    @property
    def label(self) -> int:
        assert self.sample.label is not None
        return self.sample.label


@dataclass(eq=False)
class Search:
    subject: Subject
    target: int | None
    key: int  # of its random stream
    # With `target=all`: the classes that need no example, and what its image's searches share.
    reached: set[int] | None = None
    shared: dict[str, Any] = field(default_factory=dict)
    allowance: int | None = None  # the queries that earlier stages left of the user's cap
    hints: Ints | None = None  # pixels to try: a row for each, with its position and its colour
    focus: int | None = None  # of several labels, the one that guides an untargeted search
    examples: dict[int | None, Example] = field(default_factory=dict)  # by the target they meet
    margin: float = math.inf  # the closest that any candidate came
    clean_margin: float = math.inf  # on the same scale
    lead: float = math.inf  # by how many logits its example is wrong
    queries: int = 0
    gradients: int = 0
    saw_nan: bool = False
    was_too_large: bool = False  # a candidate fooled the model, outside the threat model
    was_overruled: bool = False  # a file fooled the model, and not the user's judge
    has_responded: bool = False  # a gradient was not zero, or a score moved
    ties: int = 0  # queries that gave the same margin as the one before
    are_scores_coarse: bool = False
    reason: str = ""
    failure: str = ""  # how the model failed on it
    history: tuple[float, ...] = ()

    @property
    def aim(self) -> int:
        """The class that its criterion is about."""
        return self.subject.label if self.target is None else self.target

    @property
    def has_learnt(self) -> bool:
        """A few large steps will do, if they took it half of the way."""
        return self.has_responded and (not self._ties_past(_DEAD) or self.margin_left < 1 / 2)

    @property
    def was_blind(self) -> bool:
        if not self.queries + self.gradients:  # another target's search told it enough
            return False
        return self._ties_past(_FLAT if self.are_scores_coarse else _DEAD) or not self.has_responded

    def _ties_past(self, share: float) -> bool:
        return self.ties > share * self.queries

    @property
    def margin_left(self) -> float:
        """As a share of the clean image's."""
        return self.margin / max(self.clean_margin, TINY)

    def answer_to(self, logits: Floats) -> int:
        return self.subject.rule.answer(logits, self.subject.sample, self.target)

    def is_met_by(self, answer: int) -> bool:
        return answer != self.subject.label if self.target is None else answer == self.target

    def wants(self, answer: int) -> bool:
        """Whether an image with this answer would be a new example."""
        if self.reached is None:
            return self.is_met_by(answer)
        return answer not in self.reached and answer not in self.examples

    @property
    def is_complete(self) -> bool:
        if self.reached is not None and self.target is None:
            return len(self.reached) + len(self.examples) == len(self.subject.logits)
        return self.target in self.examples
