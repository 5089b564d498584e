"""What an attack achieved on one image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pixelaudit.core.arrays import Colour, Pixels
from pixelaudit.core.threat import Norms

# Targets that differ from image to image.
TARGETS_BY_IMAGE = ("random", "least-likely", "given")


def model_failed(error: Exception) -> str:
    return f"the model failed: {error}"


class Status(StrEnum):
    FOOLED = "fooled"
    NOT_FOUND = "not_found"
    INCONCLUSIVE = "inconclusive"  # the search could learn nothing
    ALREADY_WRONG = "already_wrong"
    SKIPPED = "skipped"
    ERROR = "error"


class StopReason(StrEnum):
    """Why a search ended, or never began. Runs store these texts."""

    FOOLED = "fooled"
    BUDGET = "budget"
    GAVE_UP = "gave up"
    TRIED_ALL = "tried all"
    PRUNED = "pruned"
    CONFIDENT = "confident"
    LAST_GENERATION = "last generation"
    LAST_ROUND = "last round"
    LAST_STEP = "last step"
    SMALLER_BUDGET = "smaller budget"
    LARGER_BUDGET = "larger budget"
    RESISTED_MORE = "resisted a larger budget"
    LESS_CONFIDENT = "less confident"
    NO_RESPONSE = "no response"
    NOT_WATCHED = "target is not a label that counts"
    OWN_TARGET = "target is the label"
    TOO_LARGE = "the attack's only examples were larger than its threat model allows"
    NO_GRADIENT = "the gradient was zero or NaN, so nothing was searched"
    SAVED_AGAIN = "the clean photo gets the wrong answer once it is saved again"
    OVERRULED = "the judge rejected every file that fooled the model"
    NAN_SCORES = "the model returned NaN for a changed image"


class PixelChange(NamedTuple):
    row: int
    column: int
    before: Colour
    after: Colour


def pixel_changes(clean: Pixels, changed: Pixels) -> tuple[PixelChange, ...]:
    return tuple(
        PixelChange(r, c, tuple(clean[r, c].tolist()), tuple(changed[r, c].tolist()))
        for r, c in np.argwhere((clean != changed).any(axis=-1)).tolist()
    )


@dataclass(frozen=True)
class Sample:
    """One input image, and what the model made of it before any attack."""

    index: int
    name: str
    label: int | None = None
    prediction: int | None = None
    confidence: float | None = None
    digest: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)  # as JSON


@dataclass(frozen=True, eq=False)
class Example:
    """An image that the user's own model was seen to get wrong.

    That of a file attack has the `file`. Its `image` is then that file decoded, `clean` is the
    full-size photo, and `size` is the perturbation's before compression.
    """

    prediction: int
    confidence: float
    size: Norms
    image: Pixels = field(repr=False)
    clean: Pixels = field(repr=False)
    path: str | None = None  # within the run folder
    details: Mapping[str, Any] = field(default_factory=dict, repr=False)  # as JSON
    file: bytes | None = field(default=None, repr=False)

    @cached_property
    def changes(self) -> tuple[PixelChange, ...]:
        if self.file is not None and "pixels" in self.details:  # as they were before compression
            return tuple(
                PixelChange(r, c, tuple(self.clean[r, c].tolist()), tuple(colour))
                for r, c, *colour in self.details["pixels"]
            )
        return pixel_changes(self.clean, self.image)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Example) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[int, float, bytes, bytes]:
        return self.prediction, self.confidence, self.image.tobytes(), self.clean.tobytes()


@dataclass(frozen=True)
class Outcome:
    sample: Sample
    attack: str
    status: Status
    queries: int = 0
    gradients: int = 0
    target: int | None = None
    margin: float | None = None  # the closest that any candidate came, in logits
    reason: str = ""  # a `StopReason`, or the text of an error
    examples: tuple[Example, ...] = ()  # one, or with target=all one for each class reached
    history: tuple[float, ...] = field(default=(), repr=False)
    details: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)  # as JSON

    @property
    def index(self) -> int:
        return self.sample.index

    @property
    def name(self) -> str:
        return self.sample.name

    @property
    def label(self) -> int | None:
        return self.sample.label

    @property
    def image(self) -> Pixels | None:
        """The adversarial image, uint8 (H, W, C); None unless fooled."""
        return self.examples[0].image if self.examples else None

    @property
    def prediction(self) -> int | None:
        """The class given to the adversarial image; None unless fooled."""
        return self.examples[0].prediction if self.examples else None

    @property
    def changes(self) -> tuple[PixelChange, ...]:
        return self.examples[0].changes if self.examples else ()

    @property
    def size(self) -> Norms | None:
        """The perturbation's norms: pixels, L-inf and L2; None unless fooled."""
        return self.examples[0].size if self.examples else None

    @property
    def reached(self) -> tuple[int, ...]:
        """Every wrong class for which there is an example."""
        return tuple(sorted(example.prediction for example in self.examples))
