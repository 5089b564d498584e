"""Finds the fastest way to score a PyTorch module that is seen to agree with the module."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from pixelaudit.attacks.base import PixelAttack
from pixelaudit.cone.bfloat16 import has_bfloat16, in_bfloat16
from pixelaudit.cone.capture import capture
from pixelaudit.cone.evaluator import ConeEvaluator
from pixelaudit.cone.graph import Graph, UnsupportedError
from pixelaudit.cone.network import ConeNetwork, DenseNetwork
from pixelaudit.cone.simplify import simplify
from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.asks import Evaluator
from pixelaudit.core.errors import one_line
from pixelaudit.core.room import Room
from pixelaudit.engine.dense import DenseEvaluator
from pixelaudit.engine.evaluators import Scoring, ScoringOptions, batch_of, slots_for
from pixelaudit.engine.mixed import mixed_if_faithful
from pixelaudit.engine.selfcheck import SelfCheck
from pixelaudit.models import Model
from pixelaudit.models.torch_module import TorchBackend, to_numpy

# The cone has overheads of its own, so it must save at least this share of the work.
_WORTHWHILE = 0.1
# Multiply-adds for each candidate, below which bfloat16 has little to speed up.
_HEAVY_ON_CPU, _HEAVY_ON_GPU = 1e7, 2e8


def folded_graph(backend: TorchBackend, image: Pixels) -> Graph:
    with backend.evaluating(), torch.no_grad():
        return simplify(capture(backend.forward, backend.to_tensor(image[None])[0]))


def gains_from_bfloat16(cost: float, like: torch.Tensor, options: ScoringOptions) -> bool:
    is_heavy = cost >= (_HEAVY_ON_GPU if like.is_cuda else _HEAVY_ON_CPU)
    is_allowed = options.precision == "auto" and like.dtype == torch.float32
    return is_allowed and is_heavy and has_bfloat16(like.device)


def choose_for_module(
    model: Model,
    backend: TorchBackend,
    image: Pixels,
    attacks: Sequence[PixelAttack],
    options: ScoringOptions,
) -> Scoring:
    on_gpu = backend.like.is_cuda
    size = batch_of(image, 2**22, most=4096) if on_gpu else batch_of(image, 2**16)
    size = options.batch_size or size
    plain = DenseEvaluator(model.logits, size, slots_for(image, 1024 if on_gpu else 64))
    precision = str(backend.like.dtype).removeprefix("torch.")
    scoring = Scoring(plain, "dense", "as asked", precision, clean_batch_size=size if on_gpu else 1)
    if options.evaluator == "dense":
        return scoring
    try:
        graph = folded_graph(backend, image)
        with backend.evaluating(), torch.no_grad():
            return _Builder(model, backend, image, options, scoring).fastest(graph, attacks)
    except UnsupportedError as error:
        return replace(scoring, reason=str(error))
    except Exception as error:  # whatever the shortcut trips on, the module itself still works
        return replace(scoring, reason=f"its graph could not be rebuilt ({one_line(error)})")


class _Builder:
    def __init__(
        self,
        model: Model,
        backend: TorchBackend,
        image: Pixels,
        options: ScoringOptions,
        plain: Scoring,
    ) -> None:
        self._model, self._backend, self._options, self._plain = model, backend, options, plain
        self._shape, self._check = image.shape, SelfCheck(model, image)

    def fastest(self, graph: Graph, attacks: Sequence[PixelAttack]) -> Scoring:
        like, options = self._backend.like, self._options
        suited = [attack.sets_one_pixel_at_a_time for attack in attacks]
        forced = options.evaluator == "cone"
        folded, cone = DenseNetwork(graph, like, options.batch_size), None
        reason = "these attacks set several pixels at once"
        if any(suited) or forced:
            cone = ConeNetwork(graph, like, options.batch_size)
            share = cone.cost / folded.cost
            reason = f"a pixel's cone is {min(share, 1):.0%} of the work"
            reason += f", dense from {cone.stopped_at} on" if cone.stopped_at else ""
            cone = cone if share <= 1 - _WORTHWHILE or forced else None

        evaluator = self._evaluator(folded, cone)
        if cone and not all(suited):
            self._check.require(self._evaluator(folded, None), "folded graph")
        reason += f"; {self._check.require(evaluator, 'cone' if cone else 'folded graph')}"
        name = "cone" if cone else "dense"
        scoring = replace(self._plain, evaluator=evaluator, name=name, reason=reason)
        if gains_from_bfloat16((cone or folded).cost, like, options):
            return self._lowered(scoring, graph)
        return scoring

    def _lowered(self, exact: Scoring, graph: Graph) -> Scoring:
        arguments = in_bfloat16(graph), self._backend.like, self._options.batch_size
        try:
            cone = ConeNetwork(*arguments) if exact.name == "cone" else None
            rough = self._evaluator(DenseNetwork(*arguments), cone)
            mixed = mixed_if_faithful(self._model, self._shape, rough, exact.evaluator)
        except RuntimeError:  # some call has no bfloat16 form
            mixed = None
        if mixed is None:
            return replace(exact, reason=f"{exact.reason}; bfloat16 would blur the ranking")
        return replace(exact, evaluator=mixed, precision="bfloat16")

    def _evaluator(self, folded: DenseNetwork, cone: ConeNetwork | None) -> Evaluator:
        slots = self._plain.evaluator.slots
        dense = DenseEvaluator(self._logits(folded), folded.batch_size, slots)
        return ConeEvaluator(cone, self._backend, self._model.as_logits, dense) if cone else dense

    def _logits(self, network: DenseNetwork) -> Callable[[Pixels], Floats]:
        room = Room()

        def call(images: Pixels) -> Floats:
            with self._backend.evaluating(), torch.inference_mode():
                batch = np.repeat(images, 2, axis=0) if len(images) == 1 else images
                raw = network(self._backend.to_tensor(batch)).reshape(len(batch), -1)
            return self._model.as_logits(to_numpy(raw[: len(images)]))

        return lambda images: np.concatenate(room.fit(lambda part: call(images[part]), len(images)))
