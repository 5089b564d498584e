"""What every attack is: frozen settings, and a search that asks and is told."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import numpy as np
from pydantic import Field, field_validator

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.asks import Ask
from pixelaudit.core.edits import Candidates
from pixelaudit.core.errors import InputError
from pixelaudit.core.goal import Goal
from pixelaudit.core.settings import Settings
from pixelaudit.core.threat import ThreatModel, threat_model

Result = TypeVar("Result")
# `logits = yield candidates`. A step is part of a search, run with `yield from`.
Step: TypeAlias = Generator[Ask, Any, Result]
Search: TypeAlias = Step[str]  # returns why it stopped, if it does so by itself
Shape: TypeAlias = tuple[int, ...]  # height, width, channels

MAX_QUERIES = 10**9
_PER_ASK = 256


def scored(candidates: Candidates, score: Callable[[Floats], Floats]) -> Step[Floats]:
    """Asks in parts, so that a success ends a long sweep early."""
    parts = []
    for start in range(0, len(candidates), _PER_ASK):
        parts.append(score((yield candidates[start : start + _PER_ASK])))
    return np.concatenate(parts)


@dataclass(frozen=True)
class Task:
    """All that a search knows. It never holds the model."""

    clean: Pixels
    logits: Floats  # of the clean image
    goal: Goal
    queries: int  # the engine ends the search here
    rng: np.random.Generator
    history: list[float] = field(default_factory=list)  # stored with the outcome
    shared: dict[str, Any] = field(default_factory=dict)  # by the searches for an image's targets

    @property
    def positions(self) -> int:
        return int(self.clean.shape[0] * self.clean.shape[1])

    @property
    def channels(self) -> int:
        return int(self.clean.shape[2])


class Attack(Settings):
    """`target` is a class, "random" or "all". `queries` caps each image and target."""

    needs_gradients: ClassVar[bool] = False

    target: int | str | None = Field(default=None, union_mode="left_to_right")
    queries: int | None = Field(default=None, ge=1, le=MAX_QUERIES)

    @field_validator("target", mode="before")
    @classmethod
    def _plain_target(cls, target: Any) -> Any:
        # A WordNet id or a name stays text; NumPy's and PyTorch's integers become Python's.
        return target.item() if hasattr(target, "item") else target

    @property
    def threat_model(self) -> ThreatModel:
        raise NotImplementedError

    @property
    def ladder(self) -> str:
        """The same for attacks that hand their examples on, from a smaller budget to a larger."""
        return str(self)

    def at_full_strength(self) -> "Attack":
        """The same attack, which spends its whole budget on an image that is fooled early."""
        is_early = getattr(self, "stop", "never") != "never" and self.threat_model.limit is not None
        return self.model_copy(update={"stop": "never"}) if is_early else self

    def check_fits(self, shape: Shape) -> None:
        """Refuse a budget that makes no sense for such images."""

    def notes(self) -> list[str]:
        """What a user should know about how its options were read."""
        return []

    def default_queries(self, shape: Shape) -> int:
        return 1000

    def query_cap(self, shape: Shape) -> int:
        return self.queries or self.default_queries(shape)


class PixelAttack(Attack):
    """Changes a few pixels, one image at a time.

    With `hide_below`, no changed pixel lies further than that outside its neighbours' range.
    With `stop="never"` it searches on after a success, and keeps the most confident example.
    """

    hide_below: float | None = Field(default=None, ge=0)
    stop: Literal["success", "never"] = "success"

    def _spelt_out(self) -> dict[str, Any]:
        return {"pixels": self.max_pixels or "min"}

    @property
    def max_pixels(self) -> int | None:
        """How many positions an example may change; None to look for the fewest."""
        raise NotImplementedError

    @property
    def threat_model(self) -> ThreatModel:
        return threat_model("pixels", self.max_pixels)

    def check_fits(self, shape: Shape) -> None:
        height, width, _ = shape
        if (self.max_pixels or 1) > height * width and "pixels" in self.model_fields_set:
            raise InputError(f"{self} changes more pixels than a {height}x{width} image has")

    def search(self, task: Task) -> Search:
        raise NotImplementedError

    @property
    def stops_at_success(self) -> bool:
        """If not, the search runs until it returns, and its best success is kept."""
        return self.stop == "success"

    @property
    def ignores_scores(self) -> bool:
        """If so, one search serves every target."""
        return False

    @property
    def sets_one_pixel_at_a_time(self) -> bool:
        """If so, its candidates suit the cone evaluator."""
        return self.max_pixels == 1

    def loss(self, goal: Goal, logits: Floats) -> Floats:
        """Which of several successes to keep: the lowest."""
        return goal.margin(logits)


class FixedPixelAttack(PixelAttack):
    """An attack that may change up to `pixels` positions."""

    pixels: int = Field(default=1, ge=1)

    @property
    def max_pixels(self) -> int:
        return self.pixels
