"""Keras models: `.keras` and `.h5` files on the torch back end, or one that is in memory."""

import os
import sys
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pixelaudit.core.environment import environment
from pixelaudit.core.errors import InputError, as_input_error, one_line, require_extra
from pixelaudit.core.files import require_modest_archive
from pixelaudit.models.keras2 import Keras2Module, read_keras2
from pixelaudit.models.keras2_config import changed_in_keras3, keras2_config
from pixelaudit.models.outputs import Outputs, named_outputs
from pixelaudit.models.request import Loaded, Wanted, existing_file
from pixelaudit.models.runtime import Runtime
from pixelaudit.models.signature import Signature, read_signature


def load(text: str, wanted: Wanted) -> Loaded:
    path = Path(text).expanduser()
    # Each library reads its setting once, when it is first imported. Keras imports TensorFlow
    # wherever that is installed, and TensorFlow would fill the terminal with its log.
    log_level = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3")
    with environment(KERAS_BACKEND="torch", TF_CPP_MIN_LOG_LEVEL=log_level):
        model = (
            read_keras2(path, None, wanted.trust) if path.is_dir() else _read(text, wanted.trust)
        )
    return adapt(model, text, wanted)


def _read(text: str, trust: bool) -> Any:
    """Keras 3 comes first even for a file of Keras 2, since only its models get the cone."""
    require_extra("keras", "keras")
    path = existing_file(text)
    require_modest_archive(path)
    with as_input_error(f"{path} is not a readable Keras file", Exception):
        old_config = keras2_config(path)
    if changed_in_keras3(old_config):
        return read_keras2(path, old_config, trust)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            import keras

            with keras.device("cpu"):
                return keras.saving.load_model(path, compile=False, safe_mode=not trust)
    except Exception as error:
        if "safe_mode" in str(error):
            raise InputError(
                f"{path} holds code, in a Lambda layer: --trust lets it run"
            ) from error
        if old_config is not None:
            return read_keras2(path, old_config, trust)
        raise InputError(
            f"Keras cannot load {path} ({one_line(error)}). If it has custom layers or only "
            "weights, build the model in file.py:factory"
        ) from error


def adapt(model: Any, name: str, wanted: Wanted) -> Loaded:
    if not hasattr(model, "layers"):
        raise InputError(f"{name} is a SavedModel that Keras 2 did not save: export it to ONNX")
    inputs = getattr(model, "inputs", None)
    if inputs is not None and len(inputs) != 1:
        raise InputError(f"{name} takes {len(inputs)} inputs, and not one batch of images")
    shape = (
        (None, *inputs[0].shape[1:]) if inputs else (None, None, None, wanted.framing.channels or 3)
    )
    signature = read_signature(name, shape, wanted)
    takes_bytes = bool(inputs) and inputs[0].dtype == "uint8"  # type: ignore[index]
    own = {"scale": 255} if takes_bytes or _takes_grey_levels(model, signature) else {}
    if _library_of(model).__name__ == "tf_keras":
        module = Keras2Module(model, signature)
        return Loaded(module, signature.framing, own, layout=signature.layout)
    if sys.modules["keras"].backend.backend() != "torch":
        runtime = Runtime(partial(_predict, model), signature, np.dtype("f"))
        return Loaded(runtime, signature.framing, own)
    return Loaded(_Inference(model, signature), signature.framing, own, layout=signature.layout)


def _library_of(model: Any) -> Any:
    old = sys.modules.get("tf_keras")
    return old if old and isinstance(model, old.Model) else sys.modules["keras"]


def _named(model: Any, outputs: Any) -> Any:
    names = getattr(model, "output_names", None)
    is_list = isinstance(outputs, list | tuple)
    return dict(zip(names or range(len(outputs)), outputs, strict=True)) if is_list else outputs


def _predict(model: Any, inputs: Any) -> Outputs:
    return named_outputs(_named(model, model.predict_on_batch(inputs)))


class _ReachedError(Exception):
    """Ends a call of the model at its first layer that has learnt anything."""


def _takes_grey_levels(model: Any, signature: Signature) -> bool:
    """Many Keras models scale 0..255 themselves: in a layer, a Lambda or plain arithmetic.

    What reaches the first layer with weights shows it, however it was spelt.
    """
    keras = _library_of(model)
    learning = [
        layer
        for layer in _leaves(model)
        if layer.weights and not isinstance(layer, keras.layers.Normalization)
    ]
    reached: list[Any] = []

    def stop(layer: Any, inputs: Any, *rest: Any, **options: Any) -> None:
        first = inputs[0] if isinstance(inputs, list | tuple) else inputs
        values = np.asarray(first.numpy(force=True) if torch.is_tensor(first) else first, float)
        if isinstance(layer, keras.layers.BatchNormalization):
            spread = np.sqrt(layer.moving_variance.numpy().mean() + layer.epsilon)
            values = (values - layer.moving_mean.numpy().mean()) / spread
        reached.append(values)
        raise _ReachedError

    sides, channels = signature.framing.size or (64, 64), signature.framing.channels or 3
    shape = (1, channels, *sides) if signature.layout == "nchw" else (1, *sides, channels)
    # Half black and half white, so that a scaling by the image's own range is seen too.
    halves = np.float32(np.indices(shape)[2] >= shape[2] / 2).reshape(signature.shape_for(shape))
    calls = [layer.call for layer in learning]
    try:
        for layer in learning:
            layer.call = partial(stop, layer)
        # Keras wraps the error in one of its own. A model that fails earlier is refused later.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            model(halves, training=False)
    finally:
        for layer, call in zip(learning, calls, strict=True):
            layer.call = call
    if not reached:
        return False
    # Fed 0..1, such a model squeezes the image into a sliver, or leaves it far from zero.
    values = reached[0]
    span, offset = np.ptp(values, axis=2 if values.ndim == 4 else None).max(), np.abs(values).max()
    return bool(span < 0.05 or offset > 10 * span)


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
            return _named(self.model, self.model(images, training=False))
