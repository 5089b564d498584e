"""The two kinds of faint attack: within a budget, and as small as can be."""

import math
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from pixelaudit.attacks.base import Attack, Shape
from pixelaudit.attacks.faint.norms import L2, NORMS, Linf
from pixelaudit.attacks.faint.rows import Looks, Rows
from pixelaudit.core.errors import InputError
from pixelaudit.core.settings import Distance
from pixelaudit.core.threat import ThreatModel, eps_text, is_whole_levels, threat_model_for_eps

if TYPE_CHECKING:
    from torch import Tensor

MAX_STEPS = 10**6
_CUSTOMARY_EPS = {"linf": 8 / 255, "l2": 0.5}


Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]


class FaintAttack(Attack):
    """`queries` caps the model's passes for each image and target, with a gradient or without."""

    needs_gradients: ClassVar[bool] = True

    def descend(self, rows: Rows) -> Looks:
        raise NotImplementedError

    @property
    def stops_at_success(self) -> bool:
        return False

    @property
    def wanted_lead(self) -> float:
        """By how many logits an example should be wrong."""
        return 0.0


class BoundedAttack(FaintAttack):
    """Stays within `eps`, on the 0..1 scale: 8/255 in L-inf and 0.5 in L2 unless given.

    With `stop="never"` a fooled image gets the remaining steps too.
    """

    norm: Literal["linf", "l2"] = "linf"
    eps: Distance = 0
    stop: Literal["success", "never"] = "success"

    @model_validator(mode="before")
    @classmethod
    def _customary_eps(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {
            "eps": _CUSTOMARY_EPS.get(str(options.get("norm")), _CUSTOMARY_EPS["linf"]),
            **options,
        }

    @model_validator(mode="after")
    def _eps_is_on_the_pixel_scale(self) -> Self:
        if self.norm == "linf" and self.eps >= 1:
            raise ValueError(_too_large("eps", self.eps))
        if self.radius < 1:
            raise ValueError(
                f"eps={self.eps:g} is less than one grey level, so no 8-bit image could differ: "
                "the least is 1/255"
            )
        return self

    def check_fits(self, shape: Shape) -> None:
        if self.norm == "l2" and self.eps >= math.sqrt(math.prod(shape)):
            raise InputError(f"{self.name}: {_too_large('eps', self.eps)}")

    def notes(self) -> list[str]:
        if self.norm != "linf" or is_whole_levels(self.eps):
            return []
        return [
            f"In 8-bit images, eps={self.eps:.10g} allows {self.radius:g} levels: {self.threat_model}."
        ]

    def _spelt_out(self) -> dict[str, Any]:
        return {"eps": eps_text(self.eps)}

    @property
    def threat_model(self) -> ThreatModel:
        return threat_model_for_eps(self.norm, self.eps)

    @property
    def radius(self) -> float:
        """The budget in grey levels."""
        return round((self.threat_model.limit or 0) * 255, 9)

    @property
    def geometry(self) -> Linf | L2:
        return NORMS[self.norm]

    @property
    def stops_at_success(self) -> bool:
        return self.stop == "success"

    @property
    def ladder(self) -> str:
        rest = self.model_dump(exclude={"eps"})
        return f"{self.name}{rest}" if self.stops_at_success else str(self)

    def whole(self, change: "Tensor", rows: Rows) -> "Tensor":
        """A change within the budget, in whole grey levels and still within it."""
        return self.geometry.whole(change, rows, self.radius)


class MinimalAttack(FaintAttack):
    """Looks for the smallest change that leaves the model wrong by `confidence` logits."""

    confidence: float = Field(default=0, ge=0)

    @property
    def wanted_lead(self) -> float:
        return self.confidence


def _too_large(name: str, value: float) -> str:
    hint = f"did you mean {value:g}/255?" if value < 255 else "8/255 is customary"
    return f"{name}={value:g} is on the 0..1 scale, and would allow any image at all; {hint}"


def require_step_fits(step_size: float | None, attack: BoundedAttack) -> None:
    if step_size is not None and attack.norm == "linf" and step_size >= 1:
        raise ValueError(_too_large("step_size", step_size))
