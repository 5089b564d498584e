"""A PyTorch model with scores, to search in place of a model that hides them. That one judges."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.backoff import Backoff
from pixelaudit.core.errors import InputError, ModelError, one_line, require_extra
from pixelaudit.graph.capture import capture
from pixelaudit.graph.decision import BeforeDecision
from pixelaudit.graph.program import UnsupportedError
from pixelaudit.models import Model
from pixelaudit.models.onnx_file import Session
from pixelaudit.models.preprocessing import GREY_LEVELS
from pixelaudit.models.runtime import RuntimeBackend
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.oracle.probes import probe_pair


class WhiteBox(NamedTuple):
    model: Model
    skips_decision: bool = False  # it gives the scores before the other's argmax


def white_box(model: Model, image: Pixels, may_skip_decision: bool = True) -> WhiteBox:
    """The model itself, if it is one. `UnsupportedError` says why there is none."""
    backend, probes = model.backend, probe_pair(image)
    is_onnx = isinstance(backend, RuntimeBackend) and isinstance(backend.runtime.run, Session)
    if not is_onnx and not isinstance(backend, TorchBackend):
        raise UnsupportedError("its layers cannot be seen from PyTorch")
    if model.output == "labels" and not may_skip_decision:
        raise UnsupportedError("it gives only its answer")
    if not isinstance(backend, TorchBackend):
        return _from_onnx(model, probes)
    if model.output == "labels" or (may_skip_decision and _seems_one_hot(model, probes)):
        try:
            return _with_scores(model, _before_decision(backend, image), probes)
        except UnsupportedError:
            if model.output == "labels":
                raise
    return WhiteBox(model)


def _from_onnx(model: Model, probes: Pixels) -> WhiteBox:
    assert isinstance(model.backend, RuntimeBackend)
    try:
        require_extra("onnx", "onnx", "onnx2pytorch")
        from pixelaudit.models.onnx_module import converted

        backend = converted(model.backend, model.output_name or "", probes)
    except Exception as error:  # a converter can fail in any way, and onnxruntime still serves
        raise UnsupportedError(f"it cannot be converted to PyTorch ({one_line(error)})") from error
    if model.output == "labels":
        return _with_scores(model, backend, probes)
    same = replace(model, backend=backend, output_name="", asks_alone=False, backoff=Backoff())
    return WhiteBox(same)


def _seems_one_hot(model: Model, probes: Pixels) -> bool:
    return model.output == "probabilities" and bool(np.isin(model.raw(probes), (0, 1)).all())


def _before_decision(backend: TorchBackend, image: Pixels) -> TorchBackend:
    with backend.evaluating():
        graph = capture(backend.forward, backend.to_tensor(image[None])[0])
    return TorchBackend(BeforeDecision(graph, backend.like), GREY_LEVELS, channels_last=False)


def _with_scores(model: Model, backend: TorchBackend, probes: Pixels) -> WhiteBox:
    """`backend` gives the scores from which `model` takes its answer."""
    scored = replace(model, backend=backend, output=None, output_name=None, backoff=Backoff())
    try:
        scored = scored.calibrated(probes[0])
        answers = [[one.logits(p[None]).argmax() for p in probes] for one in (scored, model)]
    except (InputError, ModelError) as error:
        raise UnsupportedError(f"the scores before its answer are of no use ({error})") from error
    if scored.output == "labels" or answers[0] != answers[1]:
        raise UnsupportedError("its answer is not the highest of the scores before it")
    return WhiteBox(scored, skips_decision=True)
