"""What every attack is: frozen settings, a threat model, and a loop over a batch."""

import math
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from pydantic import Field, field_validator, model_validator

from pixelaudit.core.errors import InputError
from pixelaudit.core.rule import Rule
from pixelaudit.core.settings import Distance, Settings
from pixelaudit.core.threat import (
    L0,
    ThreatModel,
    eps_text,
    is_whole_levels,
    threat_model,
    threat_model_for_eps,
)
from pixelaudit.core.upload import USUAL_QUALITY, FileFormat, Upload

if TYPE_CHECKING:
    from pixelaudit.oracle.batch import Batch
    from pixelaudit.oracle.oracle import Oracle

Shape: TypeAlias = tuple[int, ...]  # height, width, channels
Access = Literal["gradients", "scores", "labels"]
Steps = Annotated[int, Field(ge=1, le=10**6)]

_MAX_QUERIES = 10**9
# A photo is searched in up to so many cells for each pixel of the model's input, along each side.
_CELLS_PER_PIXEL, _CELLS_AT_LEAST = 4, 128
_CUSTOMARY_EPS = {"linf": 8 / 255, "l2": 0.5}


class Round(IntEnum):
    """A later round begins when every image has had the one before, and may learn from them all."""

    FIRST = 0
    SPOT_CHECK = 1  # on some of the images still standing
    FOLLOW_UP = 2  # takes what was learnt to all of them


class ModelTraits(NamedTuple):
    access: Access  # the most that the model offers
    shape: Shape
    is_random: bool = False


class Stage(NamedTuple):
    """One search of an attack, for the images that its earlier stages left.

    A "hinted" stage needs pixels to try. A "blind" one is for an image on which the last search
    had little or nothing to guide it. With `near`, an earlier search must have left less than that
    share of the clean margin. One with `if_outdone_by` runs only if the search of that name did
    better than the first round, in some spot check of the run.
    """

    attack: "Attack"
    when: Literal["always", "hinted", "blind"] = "always"
    round: Round = Round.FIRST
    if_outdone_by: str = ""
    near: float | None = None


class Attack(Settings):
    """`target` is a class, "all", or one for each image: "random", "least-likely" or "given".

    `queries` caps each image and target. An example must be wrong by `confidence` logits.

    With `file`, it changes the full-size photo, and saves it as a PNG or as a JPEG of `quality`.
    """

    access: ClassVar[Access] = "scores"
    # If so, it has later rounds, and an image that resists one budget is spared the smaller ones.
    escalates: ClassVar[bool] = False

    target: int | str | None = Field(default=None, union_mode="left_to_right")
    queries: int | None = Field(default=None, ge=1, le=_MAX_QUERIES)
    confidence: float = Field(default=0, ge=0)
    file: FileFormat | None = None
    quality: int = Field(default=USUAL_QUALITY, ge=1, le=100)

    @field_validator("file", mode="before")
    @classmethod
    def _any_spelling(cls, file: Any) -> Any:
        return file.lower().replace("jpg", "jpeg") if isinstance(file, str) else file

    @model_validator(mode="after")
    def _quality_is_a_jpegs(self) -> Self:
        if self.file != "jpeg" and self.quality != USUAL_QUALITY:
            raise ValueError("only a JPEG has a quality: add file=jpeg")
        return self

    @field_validator("target", mode="before")
    @classmethod
    def _plain_target(cls, target: Any) -> Any:
        # A WordNet id or a name stays text; NumPy's and PyTorch's integers become Python's.
        return target.item() if hasattr(target, "item") else target

    def run(self, oracle: "Oracle", batch: "Batch") -> None:
        """Asks the oracle about candidates. It is the oracle that keeps the examples."""
        raise NotImplementedError

    def stages(self, model: ModelTraits) -> list[Stage]:
        """Most attacks are a single search. Others escalate, from cheap searches to dear ones."""
        return [Stage(self)]

    @property
    def threat_model(self) -> ThreatModel:
        raise NotImplementedError

    @property
    def upload(self) -> Upload | None:
        return self.file and Upload(self.file, self.quality if self.file == "jpeg" else None)

    def most_cells(self, side: int) -> int:
        """In how many cells it searches a photo, along a side where the model has `side` pixels."""
        return max(_CELLS_PER_PIXEL * side, _CELLS_AT_LEAST)

    def on_cells(self, area: int) -> "Attack":
        """The same attack, for cells of `area` pixels that move together."""
        return self

    def query_cap_on_photos(self, shape: Shape) -> int:
        """For a model with inputs of this shape."""
        return self.query_cap((*map(self.most_cells, shape[:2]), shape[2]))

    def default_queries(self, shape: Shape) -> int:
        return 1000

    def usual_queries(self, shape: Shape) -> float:
        """For an average image, to guess a run's time by."""
        return self.query_cap(shape) / (2 if self.stops_at_success else 1)

    def query_cap(self, shape: Shape) -> int:
        return self.queries or self.default_queries(shape)

    def check_fits(self, shape: Shape) -> None:
        """Refuse a budget that makes no sense for such images."""

    def check_rule(self, rule: Rule, has_region: bool) -> None:
        """Refuse a decision rule, or a region, that it cannot follow."""

    def notes(self) -> list[str]:
        """What a user should know about how its options were read."""
        return []

    @property
    def counts_gradients(self) -> bool:
        """Its cap is on the model's passes, with a gradient or without."""
        return self.access == "gradients" and not isinstance(self.threat_model, L0)

    @property
    def stops_at_success(self) -> bool:
        """If not, the search runs to its end, and its best example is kept."""
        rule = getattr(self, "stop", "never")
        return self.threat_model.limit is not None and rule in ("success", "label")

    def at_full_strength(self) -> "Attack":
        """The same attack, which spends its whole budget on an image that is fooled early."""
        is_early = getattr(self, "stop", "never") != "never" and self.threat_model.limit is not None
        return self.model_copy(update={"stop": "never"}) if is_early else self

    @property
    def required_confidence(self) -> float:
        """Within a fixed budget, an image that is wrong by less is no example."""
        return 0 if self.threat_model.limit is None else self.confidence

    @property
    def wanted_confidence(self) -> float:
        """A search for the smallest perturbation keeps a less confident one, if that is all."""
        return self.confidence - self.required_confidence

    @property
    def family(self) -> str:
        """The same for attacks that differ only in their budget, and share their examples."""
        return str(self)

    @property
    def ignores_scores(self) -> bool:
        """If so, one search serves every target."""
        return False

    @property
    def edits_one_pixel(self) -> bool:
        """Whether each candidate sets one pixel of its base image, which suits the cone."""
        return False


class L0Attack(Attack):
    """Changes up to `pixels` positions.

    With `hide_below`, no changed pixel lies further than that outside its neighbours' range.
    With `stop="never"` it searches on after a success, and keeps the most confident example.
    """

    hide_below: float | None = Field(default=None, ge=0)
    stop: Literal["success", "never"] = "success"
    pixels: int = Field(default=1, ge=1)

    def _spelt_out(self) -> dict[str, Any]:
        return {"pixels": self.pixels}

    @property
    def threat_model(self) -> ThreatModel:
        return L0(self.pixels, self.upload)

    def check_fits(self, shape: Shape) -> None:
        height, width, _ = shape
        if (self.threat_model.limit or 1) > height * width and "pixels" in self.model_fields_set:
            raise InputError(f"{self} changes more pixels than a {height}x{width} image has")

    @property
    def edits_one_pixel(self) -> bool:
        return self.pixels == 1


class LpAttack(Attack):
    """Stays within `eps`, on the 0..1 scale: 8/255 in L-inf and 0.5 in L2 unless given.

    `queries` caps the model's passes, with a gradient or without. With `stop="never"` a fooled
    image gets the remaining steps too.
    """

    name: ClassVar[str] = "budget"
    access: ClassVar[Access] = "gradients"

    norm: Literal["linf", "l2"] = "linf"
    eps: Distance = 0
    stop: Literal["success", "never"] = "success"

    @model_validator(mode="before")
    @classmethod
    def _customary_eps(cls, options: dict[str, Any]) -> dict[str, Any]:
        eps = _CUSTOMARY_EPS.get(str(options.get("norm")), _CUSTOMARY_EPS["linf"])
        return {"eps": eps, **options}

    @model_validator(mode="after")
    def _eps_is_on_the_pixel_scale(self) -> Self:
        if self.norm == "linf" and self.eps >= 1:
            raise ValueError(too_large("eps", self.eps))
        if self.threat_model.radius < 1:
            raise ValueError(
                f"eps={self.eps:g} is less than one grey level, so no 8-bit image could differ: "
                "the least is 1/255"
            )
        return self

    def check_fits(self, shape: Shape) -> None:
        if self.norm == "l2" and not self.file and self.eps >= math.sqrt(math.prod(shape)):
            raise InputError(f"{self.name}: {too_large('eps', self.eps)}")

    def notes(self) -> list[str]:
        if self.norm != "linf" or is_whole_levels(self.eps):
            return []
        threat = self.threat_model
        return [f"In 8-bit images, eps={self.eps:.10g} allows {threat.radius:g} levels: {threat}."]

    def _spelt_out(self) -> dict[str, Any]:
        return {"eps": eps_text(self.eps)}

    @property
    def threat_model(self) -> ThreatModel:
        return threat_model_for_eps(self.norm, self.eps, self.upload)

    def most_cells(self, side: int) -> int:
        """Without gradients, detail that the resizing removes would only waste queries."""
        return super().most_cells(side) if self.access == "gradients" else 2 * side

    def on_cells(self, area: int) -> Attack:
        is_same = self.norm == "linf" or area == 1
        return self if is_same else self.model_copy(update={"eps": self.eps / math.sqrt(area)})

    @property
    def family(self) -> str:
        rest = self.model_dump(exclude={"eps"})
        return f"{self.name}{rest}" if self.stops_at_success else str(self)


class MinimalLpAttack(Attack):
    """Looks for the smallest perturbation that leaves the model wrong by `confidence` logits."""

    access: ClassVar[Access] = "gradients"
    norm: ClassVar[Literal["linf", "l2"]] = "l2"

    steps: Steps = 100

    @property
    def threat_model(self) -> ThreatModel:
        return threat_model(self.norm, None, self.upload)


def too_large(name: str, value: float) -> str:
    hint = f"did you mean {value:g}/255?" if value < 255 else "8/255 is customary"
    return f"{name}={value:g} is on the 0..1 scale, and would allow any image at all; {hint}"
