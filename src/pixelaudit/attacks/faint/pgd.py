"""The fast gradient sign method (Goodfellow et al.) and projected descent (Madry et al.)."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from pixelaudit.attacks.base import Shape
from pixelaudit.attacks.faint.base import BoundedAttack, Steps, require_step_fits
from pixelaudit.attacks.faint.norms import TINY, in_range, total
from pixelaudit.attacks.faint.rows import Look, Looks, Rows
from pixelaudit.core.settings import Distance
from pixelaudit.core.threat import eps_text

if TYPE_CHECKING:
    from torch import Tensor

_SMALLEST_ZOOM = 0.9


class FGSM(BoundedAttack):
    """One step of the whole budget."""

    name: ClassVar[str] = "fgsm"

    def default_queries(self, shape: Shape) -> int:
        return 1

    @property
    def ladder(self) -> str:
        return str(self)  # sharing would save one gradient, and not give the formula's result

    def at_full_strength(self) -> Self:
        return self

    def descend(self, rows: Rows) -> Looks:
        yield Look(rows.low * 0)
        step = self.geometry.steepest(rows.gradient) * -self.radius
        yield Look(self.whole(in_range(step, rows), rows), last=True)


class PGD(BoundedAttack):
    """Steps of `step_size`, which is 2.5 * eps / steps unless given.

    For examples that transfer, `momentum` keeps that share of earlier gradients (Dong et al.), and
    `diversity` is the chance that a step sees the image shrunk and shifted (Xie et al.).
    """

    name: ClassVar[str] = "pgd"

    steps: Steps = 20
    step_size: Distance | None = None
    random_start: bool = True
    momentum: float = Field(default=0, ge=0, le=1)
    diversity: float = Field(default=0, ge=0, le=1)

    @model_validator(mode="after")
    def _step_is_on_the_pixel_scale(self) -> Self:
        require_step_fits(self.step_size, self)
        return self

    def _spelt_out(self) -> dict[str, Any]:
        step = {"step_size": eps_text(self.step_size)} if self.step_size else {}
        return super()._spelt_out() | step

    def default_queries(self, shape: Shape) -> int:
        return self.steps

    def descend(self, rows: Rows) -> Looks:
        norm, radius = self.geometry, self.radius
        steps = min(self.steps, self.queries or self.steps)
        step = self.step_size * 255 if self.step_size else 2.5 * radius / steps
        rows.change = norm.random(radius, rows) if self.random_start else rows.low * 0
        rows.heading = rows.each(0)
        for _ in range(steps):
            yield Look(self.whole(rows.change, rows), zoom=self._zoom(rows))
            if self.momentum:
                scaled = rows.gradient / total(rows.gradient.abs()).clamp_min(TINY)
                rows.gradient = rows.heading = rows.heading * self.momentum + scaled
            moved = rows.change - norm.steepest(rows.gradient).mul_(step)
            rows.change = norm.project(moved, radius, rows)
        yield Look(self.whole(rows.change, rows), last=True)

    def _zoom(self, rows: Rows) -> "Tensor | None":
        def sample(rng: np.random.Generator) -> list[float]:
            scale = rng.uniform(_SMALLEST_ZOOM, 1) if rng.random() < self.diversity else 1
            return [scale, *rng.uniform(scale - 1, 1 - scale, 2)]

        return rows.draw(sample) if self.diversity else None
