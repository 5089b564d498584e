"""Carlini and Wagner's attacks. Both end by shrinking their best float among 8-bit images."""

import math
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from pixelaudit.attacks.base import Shape
from pixelaudit.attacks.faint.base import MinimalAttack, Steps
from pixelaudit.attacks.faint.norms import LINF, in_range, total
from pixelaudit.attacks.faint.rows import Look, Looks, Rows
from pixelaudit.attacks.faint.shrink import shrink_l2, shrink_linf
from pixelaudit.core.threat import ThreatModel, threat_model

if TYPE_CHECKING:
    from torch import Tensor

_FINISHING_STEPS = 40
# Half a level past each end, so that black and white lie at a finite place on the tanh curve.
_HALF_RANGE = 128


class _Carlini(MinimalAttack):
    """Adam minimises a penalty on the change, plus `constant` times the margin still to go."""

    steps: Steps = 100
    learning_rate: float = Field(default=0.01, gt=0, le=1)
    constant: float = Field(default=1e-3, gt=0, le=1e10)

    def descend(self, rows: Rows) -> Looks:
        cap = self.query_cap(rows.low.shape[1:])
        finishing = min(_FINISHING_STEPS, (cap + 1) // 2)
        rows.allowed = rows.each(cap - finishing)
        rows.weight, rows.least, rows.best = (
            rows.each(self.constant),
            rows.each(math.inf),
            rows.low * 0,
        )
        self._restart(rows)
        yield from self._search(rows)
        rows.allowed, rows.change = rows.each(cap), in_range(rows.best, rows)
        rows.wake()
        shrink = shrink_l2 if self.threat_model.norm == "l2" else shrink_linf
        yield from shrink(rows, finishing)

    def _search(self, rows: Rows) -> Looks:
        raise NotImplementedError

    def _restart(self, rows: Rows) -> None:
        rows.place, rows.change = ((-rows.low - 127.5) / _HALF_RANGE).atanh(), rows.low * 0
        rows.mean, rows.power = rows.each(0), rows.each(0)
        rows.mean_bias, rows.power_bias = rows.each(1), rows.each(1)

    def _keep_if_best(self, rows: Rows, size: "Tensor") -> "Tensor":
        """Returns which rows have succeeded."""
        succeeded = rows.margin < -rows.lead
        if (is_best := succeeded & (size < rows.least)).any():
            rows.best = rows.change.where(is_best, rows.best)
            rows.least = size.where(is_best, rows.least)
        return succeeded

    def _adam(self, rows: Rows, penalty_slope: "Tensor") -> None:
        """One step. Slopes are for the 0..1 scale, which the paper's constants assume."""
        pull = (rows.weight * 255).where(rows.margin >= -rows.lead, 0)
        slope = (rows.gradient * pull + penalty_slope) * ((1 - rows.place.tanh().square()) / 2)
        rows.mean = rows.mean * 0.9 + slope * 0.1
        rows.power = rows.power * 0.999 + slope.square_() * 0.001
        rows.mean_bias, rows.power_bias = rows.mean_bias * 0.9, rows.power_bias * 0.999
        spread = (rows.power / (1 - rows.power_bias)).sqrt_().add_(1e-8)
        rate = rows.awake * self.learning_rate / (1 - rows.mean_bias)
        rows.place = rows.place - rows.mean * rate / spread
        rows.change = in_range(rows.place.tanh().mul_(_HALF_RANGE).add_(127.5).add_(rows.low), rows)


class CarliniL2(_Carlini):
    """The penalty is the squared L2 size, and the constant is bisected in `searches` descents.

    A descent ends when it has stalled, unless `stop` is "never". The paper has `steps=1000`.
    """

    name: ClassVar[str] = "cw-l2"

    searches: int = Field(default=9, ge=1, le=30)
    stop: Literal["stalled", "never"] = "stalled"

    @property
    def threat_model(self) -> ThreatModel:
        return threat_model("l2", None)

    def default_queries(self, shape: Shape) -> int:
        return self.searches * self.steps + _FINISHING_STEPS

    def _search(self, rows: Rows) -> Looks:
        rows.too_low, rows.enough = rows.each(0), rows.each(math.inf)
        for _ in range(self.searches):
            yield from self._descent(rows)
            rows.enough = rows.weight.where(rows.succeeded, rows.enough)
            rows.too_low = rows.too_low.where(rows.succeeded, rows.weight)
            middle = (rows.too_low + rows.enough) / 2
            rows.weight = middle.where(middle.isfinite(), (rows.weight * 10).clamp_max(1e10))
            self._restart(rows)

    def _descent(self, rows: Rows) -> Looks:
        rows.wake()
        rows.succeeded, rows.checked = rows.each(0).bool(), rows.each(math.inf)
        for step in range(self.steps):
            if not rows.awake.any():
                return
            yield Look(rows.change, whole=False, soft=False)
            squared = total(rows.change.square()) / 255**2
            rows.succeeded |= self._keep_if_best(rows, squared)
            if self.stop == "stalled" and step % max(self.steps // 10, 10) == 0:
                loss = squared + rows.weight * (rows.margin + rows.lead).clamp_min(0)
                rows.awake, rows.checked = rows.awake & (loss < rows.checked * 0.9999), loss
            self._adam(rows, rows.change * (2 / 255))


class CarliniLinf(_Carlini):
    """The penalty is the sum of all that exceeds a threshold, which falls after each success.

    After `steps` without one the constant doubles, up to `largest_constant`.
    """

    name: ClassVar[str] = "cw-linf"

    learning_rate: float = Field(default=0.005, gt=0, le=1)
    constant: float = Field(default=0.01, gt=0, le=1e10)
    largest_constant: float = Field(default=20, gt=0, le=1e10)
    decrease: float = Field(default=0.9, gt=0, lt=1)

    @property
    def threat_model(self) -> ThreatModel:
        return threat_model("linf", None)

    def default_queries(self, shape: Shape) -> int:
        return 20 * self.steps + _FINISHING_STEPS

    def _search(self, rows: Rows) -> Looks:
        rows.threshold, rows.waited = rows.each(255), rows.each(0)
        while rows.awake.any():
            yield Look(rows.change, whole=False, soft=False)
            size = LINF.size(rows.change)
            # What lies within half a level of the threshold rounds to it.
            solved = self._keep_if_best(rows, size) & (size < rows.threshold + 0.5)
            lower = rows.threshold.minimum(size) * self.decrease
            rows.threshold = lower.where(solved, rows.threshold)
            rows.waited = (rows.waited + 1).where(~solved, 0)
            rows.weight = (rows.weight * 2).where(rows.waited == self.steps, rows.weight)
            rows.waited = rows.waited % self.steps
            self._adam(rows, rows.change.sign() * (rows.change.abs() > rows.threshold))
            rows.awake = rows.awake & (rows.least > 1) & (rows.weight <= self.largest_constant)
