"""Chooses how candidates are scored, and says why."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from pixelaudit.attacks.base import PixelAttack
from pixelaudit.core.arrays import Pixels
from pixelaudit.core.asks import Evaluator, Slope, SlopeAt
from pixelaudit.core.errors import InputError, require_choice, require_whole
from pixelaudit.engine.dense import DenseEvaluator
from pixelaudit.models import Model

EvaluatorChoice = Literal["auto", "cone", "dense"]
Precision = Literal["auto", "float32"]


@dataclass(frozen=True)
class Scoring:
    evaluator: Evaluator
    name: str  # "cone" or "dense"
    reason: str
    precision: str = "float32"
    slopes: Callable[[Sequence[tuple[Pixels, SlopeAt]]], list[Slope]] | None = None
    # How many clean images the model judges at once. Alone, an image's scores are the same
    # to the last bit whatever else is in the run, and on a CPU that costs little.
    clean_batch_size: int = 1


@dataclass(frozen=True)
class ScoringOptions:
    evaluator: EvaluatorChoice = "auto"
    precision: Precision = "auto"
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require_choice("evaluator", self.evaluator, EvaluatorChoice)
        require_choice("precision", self.precision, Precision)
        if self.batch_size is not None:
            require_whole("batch size", self.batch_size)


def choose_scoring(
    model: Model, image: Pixels, attacks: Sequence[PixelAttack], options: ScoringOptions
) -> Scoring:
    adapter = sys.modules.get("pixelaudit.models.torch_module")
    if adapter is not None and isinstance(model.backend, adapter.TorchBackend):
        from pixelaudit.engine.torch_scoring import choose_for_module

        scoring = choose_for_module(model, model.backend, image, attacks, options)
    else:
        size = options.batch_size or batch_of(image, pixels=2**18)
        dense = DenseEvaluator(model.logits, size, slots_for(image))
        scoring = Scoring(dense, "dense", "its layers cannot be seen from PyTorch")
    if options.evaluator == "cone" and scoring.name != "cone":
        raise InputError(f"the cone evaluator cannot run {model.name}: {scoring.reason}")
    return scoring


def batch_of(image: Pixels, pixels: int, least: int = 4, most: int = 256) -> int:
    """How many such images hold about `pixels` pixels."""
    return int(min(max(pixels // (image.shape[0] * image.shape[1]), least), most))


def slots_for(image: Pixels, most: int = 64) -> int:
    """Each running search keeps maps of about 200 bytes a pixel."""
    return batch_of(image, pixels=most * 2**15, least=2, most=most)
