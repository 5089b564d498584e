"""A PyTorch model with scores, to search in place of a model that hides them. That one judges."""

from dataclasses import replace

import numpy as np

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.backoff import Backoff
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.graph.capture import capture
from pixelaudit.graph.decision import BeforeDecision
from pixelaudit.graph.program import UnsupportedError
from pixelaudit.models import Model
from pixelaudit.models.preprocessing import GREY_LEVELS
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.oracle.probes import probe_pair


def white_box(model: Model, image: Pixels, may_skip_decision: bool = True) -> Model:
    """The model itself, if it is one. `UnsupportedError` says why there is none."""
    backend, probes = model.backend, probe_pair(image)
    if not isinstance(backend, TorchBackend):
        raise UnsupportedError("its layers cannot be seen from PyTorch")
    if model.output == "labels" and not may_skip_decision:
        raise UnsupportedError("it gives only its answer")
    if model.output == "labels" or (may_skip_decision and _seems_one_hot(model, probes)):
        try:
            return _with_scores(model, _before_decision(backend, image), probes)
        except UnsupportedError:
            if model.output == "labels":
                raise
    return model


def _seems_one_hot(model: Model, probes: Pixels) -> bool:
    return model.output == "probabilities" and bool(np.isin(model.raw(probes), (0, 1)).all())


def _before_decision(backend: TorchBackend, image: Pixels) -> TorchBackend:
    with backend.evaluating():
        graph = capture(backend.forward, backend.to_tensor(image[None])[0])
    return TorchBackend(BeforeDecision(graph, backend.like), GREY_LEVELS, channels_last=False)


def _with_scores(model: Model, backend: TorchBackend, probes: Pixels) -> Model:
    """`backend` gives the scores from which `model` takes its answer."""
    scored = replace(model, backend=backend, output=None, output_name=None, backoff=Backoff())
    try:
        scored = scored.calibrated(probes[0])
        answers = [[one.logits(p[None]).argmax() for p in probes] for one in (scored, model)]
    except (InputError, ModelError) as error:
        raise UnsupportedError(f"the scores before its answer are of no use ({error})") from error
    if answers[0] != answers[1]:
        raise UnsupportedError("its answer is not the highest of the scores before it")
    return scored
