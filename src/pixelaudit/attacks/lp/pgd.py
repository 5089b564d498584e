"""The fast gradient sign method (Goodfellow et al.) and projected descent (Madry et al.)."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional

from pixelaudit.attacks.base import LpAttack, Shape, Steps, too_large
from pixelaudit.core.settings import Distance
from pixelaudit.core.threat import TINY, Linf, ThreatModel, eps_text, in_range, per_image, total
from pixelaudit.oracle.batch import Batch, Streams
from pixelaudit.oracle.oracle import Oracle

_SMALLEST_SCALE = 0.9


class FGSM(LpAttack):
    """One step of the whole budget."""

    name: ClassVar[str] = "fgsm"

    def default_queries(self, shape: Shape) -> int:
        return 1

    @property
    def family(self) -> str:
        return str(self)  # sharing would save one gradient, and not give the formula's result

    def at_full_strength(self) -> Self:
        return self

    def run(self, oracle: Oracle, batch: Batch) -> None:
        clean, threat = batch.clean, batch.threat_model
        at_clean = oracle.value_and_grad(clean * 0, batch.criterion.log_odds, is_rounded=False)
        oracle.submit(in_range(threat.steepest(at_clean.gradient) * -threat.radius, clean))


class PGD(LpAttack):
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
        if self.step_size is not None and self.norm == "linf" and self.step_size >= 1:
            raise ValueError(too_large("step_size", self.step_size))
        return self

    def _spelt_out(self) -> dict[str, Any]:
        step = {"step_size": eps_text(self.step_size)} if self.step_size else {}
        return super()._spelt_out() | step

    def default_queries(self, shape: Shape) -> int:
        return self.steps

    def run(self, oracle: Oracle, batch: Batch) -> None:
        def gradient_at(delta: Tensor) -> Tensor:
            transform = self._input_diversity(batch.random) if self.diversity else None
            loss = batch.criterion.log_odds
            return oracle.value_and_grad(delta, loss, transform=transform).gradient

        oracle.submit(self.descend(batch.clean, batch.random, gradient_at))

    def descend(
        self, clean: Tensor, random: Streams, gradient_at: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The last perturbation. Adversarial training calls this with its own gradients."""
        threat, steps = self.threat_model, min(self.steps, self.queries or self.steps)
        step_size = self.step_size * 255 if self.step_size else 2.5 * threat.radius / steps
        delta = random_start(threat, clean, random) if self.random_start else clean * 0
        velocity = clean.new_zeros(())
        for _ in range(steps):
            gradient = gradient_at(delta)
            if self.momentum:
                scaled = gradient / per_image(total(gradient.abs()).clamp_min(TINY))
                gradient = velocity = velocity * self.momentum + scaled
            delta = threat.project(delta.sub(threat.steepest(gradient), alpha=step_size), clean)
        return delta

    def _input_diversity(self, random: Streams) -> Callable[[Tensor, Tensor], Tensor]:
        chance, share, *shifts = random.uniform(4).unbind(1)
        scales = (1 - (1 - _SMALLEST_SCALE) * share).where(chance < self.diversity, 1)
        return partial(_shrunk, scales, (2 * torch.stack(shifts, 1) - 1) * (1 - scales[:, None]))


def random_start(threat: ThreatModel, clean: Tensor, random: Streams) -> Tensor:
    if isinstance(threat, Linf):
        direction = random.uniform(*clean.shape[1:]).mul_(2).sub_(1)
    else:
        direction = threat.steepest(random.normal(*clean.shape[1:])) * random.uniform(1, 1, 1)
    return in_range(direction.mul_(threat.radius), clean)


def _shrunk(scales: Tensor, shifts: Tensor, images: Tensor, rows: Tensor) -> Tensor:
    """Each image shrunk onto black. Those at scale 1 stay exactly as they are."""
    planes, scales = images.permute(0, 3, 1, 2), scales[rows]
    identity = torch.eye(2, device=images.device).expand(len(rows), 2, 2)
    moves = torch.cat([identity, shifts[rows, :, None]], 2) / scales[:, None, None]
    grid = functional.affine_grid(moves, list(planes.shape), align_corners=False)
    shrunk = functional.grid_sample(planes, grid, align_corners=False).permute(0, 2, 3, 1)
    return images.where(per_image(scales == 1), shrunk)
