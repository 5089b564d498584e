"""One attack on one image, for one criterion, and what came of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.outcome import Example, Outcome, Sample


@dataclass(frozen=True)
class Subject:
    """An image that the model gets right."""

    sample: Sample
    clean: Pixels
    logits: Floats
    # The attacks that it has had. Those whose examples a larger budget may take have the outcome.
    done: Mapping[str, Outcome | None] = field(default_factory=dict)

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

    examples: dict[int | None, Example] = field(default_factory=dict)  # by the target they meet
    margin: float = math.inf  # the closest that any candidate came
    lead: float = math.inf  # by how many logits its example is wrong
    queries: int = 0
    gradients: int = 0
    saw_nan: bool = False
    was_too_large: bool = False  # a candidate fooled the model, outside the threat model
    has_responded: bool = False  # a gradient was not zero, or a score moved
    reason: str = ""
    failure: str = ""  # how the model failed on it
    history: tuple[float, ...] = ()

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
