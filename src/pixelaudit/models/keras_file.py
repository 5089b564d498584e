"""Keras models: `.keras` and `.h5` files on the torch back end, or one that is in memory."""

import os
import sys
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from pixelaudit.core.errors import InputError, one_line, require_extra
from pixelaudit.core.limits import require_modest_archive
from pixelaudit.models.outputs import unwrap
from pixelaudit.models.request import Loaded, Wanted, existing_file
from pixelaudit.models.runtime import Runtime
from pixelaudit.models.signature import read_signature


def load(text: str, wanted: Wanted) -> Loaded:
    require_extra("keras", "keras")
    path = existing_file(text)
    require_modest_archive(path)
    # Keras reads this once, when it is first imported.
    with patch.dict(os.environ, KERAS_BACKEND="torch"):
        import keras
    try:
        with torch.random.fork_rng(devices=[]), keras.device("cpu"):
            model = keras.saving.load_model(path, compile=False, safe_mode=not wanted.trust)
    except Exception as error:
        if "safe_mode" in str(error):
            raise InputError(
                f"{path} holds code, in a Lambda layer: --trust lets it run"
            ) from error
        raise InputError(
            f"Keras {keras.__version__} cannot load {path} ({one_line(error, 120)}). If it is from "
            "Keras 2, or has custom layers or only weights, build the model in file.py:factory, "
            "or export it to ONNX"
        ) from error
    return adapt(model, text, wanted)


def adapt(model: Any, name: str, wanted: Wanted) -> Loaded:
    inputs = getattr(model, "inputs", None)
    if inputs is not None and len(inputs) != 1:
        raise InputError(f"{name} takes {len(inputs)} inputs, and not one batch of images")
    shape = (
        (None, *inputs[0].shape[1:]) if inputs else (None, None, None, wanted.framing.channels or 3)
    )
    signature = read_signature(name, shape, wanted)
    takes_bytes = bool(inputs) and inputs[0].dtype == "uint8"  # type: ignore[index]
    own = {"scale": 255} if takes_bytes or _rescales_first(model) else {}
    if sys.modules["keras"].backend.backend() != "torch":
        runtime = Runtime(lambda x: _first(model.predict_on_batch(x)), signature, np.dtype("f"))
        return Loaded(runtime, signature.framing, own)
    return Loaded(_Inference(model, signature), signature.framing, own, layout=signature.layout)


def _first(outputs: Any) -> Any:
    return unwrap(tuple(outputs) if isinstance(outputs, list) else outputs)


def _rescales_first(model: Any) -> bool:
    """Many Keras models scale grey levels themselves, before their first layer with weights."""
    for layer in _leaves(model):
        if (kind := type(layer).__name__) == "Rescaling":
            return bool(np.max(layer.scale) < 0.01)
        if kind == "Normalization":
            return bool(sys.modules["keras"].ops.max(layer.mean) > 1)
        if layer.weights:
            return False
    return False


def _leaves(layer: Any) -> list[Any]:
    inner = getattr(layer, "layers", None)
    return [layer] if inner is None else [leaf for part in inner for leaf in _leaves(part)]


class _Inference(torch.nn.Module):
    def __init__(self, model: Any, signature: Any) -> None:
        super().__init__()
        self.model, self._signature = model, signature

    def forward(self, images: torch.Tensor) -> Any:
        if self._signature.form != "images":
            images = images.reshape(self._signature.shape_for(images.shape))
        with sys.modules["keras"].device(str(images.device)):
            return _first(self.model(images, training=False))
