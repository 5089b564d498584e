"""Carlini and Wagner's attacks. Both end by shrinking their best float among 8-bit images."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from pixelaudit.attacks.base import MinimalLpAttack, Shape
from pixelaudit.attacks.lp.shrink import shrink_l2, shrink_linf
from pixelaudit.core.threat import in_range, per_image, total
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_FINISHING_STEPS = 40
# Half a level past each end, so that black and white lie at a finite place on the tanh curve.
_HALF_RANGE = 128


class _TanhAdam:
    """Adam on the paper's change of variables. Slopes are for the 0..1 scale, as it assumes."""

    def __init__(self, clean: Tensor, learning_rate: float) -> None:
        self._clean, self._learning_rate = clean, learning_rate
        self._place, self._steps = ((clean - 127.5) / _HALF_RANGE).atanh(), 0
        self._mean = self._power = clean.new_zeros(())

    def step(self, slope: Tensor) -> Tensor:
        """Returns the new perturbation."""
        slope = slope * ((1 - self._place.tanh().square()) / 2)
        self._steps += 1
        self._mean = self._mean * 0.9 + slope * 0.1
        self._power = self._power * 0.999 + slope.square_() * 0.001
        spread = (self._power / (1 - 0.999**self._steps)).sqrt_().add_(1e-8)
        self._place -= self._mean * (self._learning_rate / (1 - 0.9**self._steps)) / spread
        image = self._place.tanh().mul_(_HALF_RANGE).add_(127.5)
        return in_range(image.sub_(self._clean), self._clean)


class _Carlini(MinimalLpAttack):
    """Adam minimises a penalty on the perturbation, plus `constant` times the margin to go."""

    learning_rate: float = Field(default=0.01, gt=0, le=1)
    constant: float = Field(default=1e-3, gt=0, le=1e10)

    def run(self, oracle: Oracle, batch: Batch) -> None:
        finishing = min(_FINISHING_STEPS, (oracle.query_cap + 1) // 2)
        best = self._search(oracle, batch, finishing)
        shrink = shrink_l2 if self.norm == "l2" else shrink_linf
        shrink(oracle, batch, best, finishing, batch.criterion.margin)

    def _search(self, oracle: Oracle, batch: Batch, spared: int) -> Tensor:
        """The smallest float perturbations that succeed, with `spared` queries left."""
        raise NotImplementedError


class CarliniL2(_Carlini):
    """The penalty is the squared L2 norm, and the constant is bisected in `searches` descents.

    A descent ends when it has stalled, unless `stop` is "never". The paper has `steps=1000`.
    """

    name: ClassVar[str] = "cw-l2"

    searches: int = Field(default=9, ge=1, le=30)
    stop: Literal["stalled", "never"] = "stalled"

    def default_queries(self, shape: Shape) -> int:
        return self.searches * self.steps + _FINISHING_STEPS

    def _search(self, oracle: Oracle, batch: Batch, spared: int) -> Tensor:
        clean, lead = batch.clean, oracle.lead
        best, least = clean * 0, clean.new_full((len(clean),), math.inf)
        constant, too_low, enough = (
            torch.full_like(least, self.constant),
            least.new_zeros(()),
            least,
        )
        for _ in range(self.searches):
            adam, delta = _TanhAdam(clean, self.learning_rate), clean * 0
            is_going, checked = oracle.active, torch.full_like(least, math.inf)
            has_succeeded = torch.zeros_like(is_going)
            for step in range(self.steps):
                if not (is_going := is_going & (oracle.remaining > spared)).any():
                    break
                _, margin, gradient = oracle.value_and_grad(
                    delta, batch.criterion.margin, is_going, is_rounded=False
                )
                squared, short = total(delta.square()) / 255**2, (margin + lead).float()
                is_best = (short < 0) & (squared < least)
                best, least = delta.where(per_image(is_best), best), squared.where(is_best, least)
                has_succeeded |= short < 0
                if self.stop == "stalled" and step % max(self.steps // 10, 10) == 0:
                    loss = squared + constant * short.clamp_min(0)
                    is_going, checked = is_going & (loss < checked * 0.9999), loss
                pull = per_image((constant * 255).where(short >= 0, 0))
                delta = adam.step(gradient * pull + delta * (2 / 255))
            enough = constant.where(has_succeeded, enough)
            too_low = too_low.where(has_succeeded, constant)
            middle = (too_low + enough) / 2
            constant = middle.where(middle.isfinite(), (constant * 10).clamp_max(1e10))
        return best


class CarliniLinf(_Carlini):
    """The penalty is the sum of all that exceeds a threshold, which falls after each success.

    After `steps` without one the constant doubles, up to `largest_constant`.
    """

    name: ClassVar[str] = "cw-linf"
    norm: ClassVar[Literal["linf", "l2"]] = "linf"
    learning_rate: float = Field(default=0.005, gt=0, le=1)
    constant: float = Field(default=0.01, gt=0, le=1e10)
    largest_constant: float = Field(default=20, gt=0, le=1e10)
    decrease: float = Field(default=0.9, gt=0, lt=1)

    def default_queries(self, shape: Shape) -> int:
        return 20 * self.steps + _FINISHING_STEPS

    def _search(self, oracle: Oracle, batch: Batch, spared: int) -> Tensor:
        clean, lead, is_going = batch.clean, oracle.lead, oracle.active
        adam, delta, best = _TanhAdam(clean, self.learning_rate), clean * 0, clean * 0
        least, constant, threshold, waited = (
            clean.new_full((len(clean),), start) for start in (math.inf, self.constant, 255, 0)
        )
        while (is_going := is_going & oracle.active & (oracle.remaining > spared)).any():
            _, margin, gradient = oracle.value_and_grad(
                delta, batch.criterion.margin, is_going, is_rounded=False
            )
            size, succeeds = batch.threat_model.size(delta), margin < -lead
            is_best = succeeds & (size < least)
            best, least = delta.where(per_image(is_best), best), size.where(is_best, least)
            # What lies within half a level of the threshold rounds to it.
            is_solved = succeeds & (size < threshold + 0.5)
            threshold = (threshold.minimum(size) * self.decrease).where(is_solved, threshold)
            waited = (waited + 1).where(~is_solved, 0)
            constant, waited = (
                (constant * 2).where(waited == self.steps, constant),
                waited % self.steps,
            )
            pull = per_image((constant * 255).where(~succeeds, 0))
            delta = adam.step(gradient * pull + delta.sign() * (delta.abs() > per_image(threshold)))
            is_going = is_going & (least > 1) & (constant <= self.largest_constant)
        return best
