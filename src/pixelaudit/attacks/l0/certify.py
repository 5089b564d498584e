"""Certificates: proofs that no change to a few pixels alters an image's answer."""

import math
from typing import ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from pixelaudit.attacks.base import L0Attack, ModelTraits, Shape, Stage
from pixelaudit.core.logits import UNDERFLOW_DEPTH, clearance
from pixelaudit.core.outcome import StopReason
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_LEVELS = 256
_LOGITS_PER_CALL, _EDITS_PER_CALL = 2**20, 4096


class Certify(L0Attack):
    """Behind masking it checks every view. Otherwise it tries every value of one grey pixel."""

    name: ClassVar[str] = "certify"
    certifies: ClassVar[bool] = True

    @model_validator(mode="after")
    def _covers_everything(self) -> Self:
        if others := self.model_dump(exclude_defaults=True, exclude={"pixels"}):
            raise ValueError(
                "a certificate covers every change at the model's input and every wrong answer, "
                f"so it takes no {next(iter(others))} option"
            )
        return self

    def stages(self, model: ModelTraits) -> list[Stage]:
        return [Stage(EveryView(pixels=self.pixels) if model.is_masked else EveryValue())]

    def at_full_strength(self) -> Self:
        return self

    @property
    def edits_one_pixel(self) -> bool:
        return True


class EveryView(Certify):
    """If all views are right, so are those that mask the changed pixels, and they decide."""

    name: ClassVar[str] = "every-view"

    def default_queries(self, shape: Shape) -> int:
        return 1

    def run(self, oracle: Oracle, batch: Batch) -> None:
        logits = oracle.clean_views()[:, 1:]  # the whole image is blind to nothing
        margins = batch.criterion.margin(logits)
        oracle.stop((margins > _clearance(logits)).all(1), StopReason.EVERY_VIEW)
        oracle.stop((margins >= 0).all(1), StopReason.CLOSE_CALL)
        oracle.stop(oracle.active, StopReason.WRONG_VIEW)


class EveryValue(Certify):
    """The fast scorer only guides: the model itself must agree on each call's closest edit."""

    name: ClassVar[str] = "every-value"

    def default_queries(self, shape: Shape) -> int:
        return shape[0] * shape[1] * _LEVELS

    @property
    def ignores_scores(self) -> bool:
        return True

    def run(self, oracle: Oracle, batch: Batch) -> None:
        count, area = len(batch), math.prod(batch.images.shape[1:3])
        rows = torch.arange(count, device=batch.images.device)
        # Black and white first, since they succeed most often.
        levels = (torch.arange(_LEVELS) - 127.5).abs().argsort(descending=True, stable=True)
        levels = levels.to(rows.device)
        step = min(max(_LOGITS_PER_CALL // batch.logits.numel(), 1), _EDITS_PER_CALL)
        is_clear = torch.ones_like(oracle.active)
        for start in range(0, area * _LEVELS, step):
            edits = torch.arange(start, min(start + step, area * _LEVELS), device=rows.device)
            positions, colours = (edits % area).expand(count, -1), levels[edits // area]
            colours = colours.expand(count, -1)[..., None]
            logits, margins = oracle.scores_of_edits(None, positions, colours)
            needed = _clearance(logits)
            is_clear &= (margins > needed).all(1)
            closest = rows, margins.argmin(1)
            own = batch.criterion.margin(oracle.own_scores(positions[closest], colours[closest]))
            gap = own.clamp_max(UNDERFLOW_DEPTH) - margins[closest].clamp_max(UNDERFLOW_DEPTH)
            is_clear &= gap.abs() < needed[closest] / 2
        oracle.stop(is_clear, StopReason.EVERY_VALUE)
        oracle.stop(oracle.active, StopReason.CLOSE_CALL)


def _clearance(logits: Tensor) -> Tensor:
    return torch.from_numpy(clearance(logits.numpy(force=True))).to(logits.device)
