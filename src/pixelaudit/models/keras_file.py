"""Keras models: `.keras` and `.h5` files on the torch back end, or one that is in memory."""

import sys
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from pixelaudit.core.environment import environment
from pixelaudit.core.errors import InputError, one_line, require_extra
from pixelaudit.core.files import require_modest_archive
from pixelaudit.models.outputs import Outputs, named_outputs
from pixelaudit.models.request import Loaded, Wanted, existing_file
from pixelaudit.models.runtime import Runtime
from pixelaudit.models.signature import Signature, read_signature


def load(text: str, wanted: Wanted) -> Loaded:
    require_extra("keras", "keras")
    path = existing_file(text)
    require_modest_archive(path)
    # Keras reads this once, when it is first imported.
    with environment(KERAS_BACKEND="torch"):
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
    own = {"scale": 255} if takes_bytes or _takes_grey_levels(model, signature) else {}
    if sys.modules["keras"].backend.backend() != "torch":
        runtime = Runtime(partial(_predict, model), signature, np.dtype("f"))
        return Loaded(runtime, signature.framing, own)
    return Loaded(_Inference(model, signature), signature.framing, own, layout=signature.layout)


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
    keras = sys.modules["keras"]
    learning = [
        layer
        for layer in _leaves(model)
        if layer.weights and not isinstance(layer, keras.layers.Normalization)
    ]
    reached: list[Any] = []

    def stop(layer: Any, inputs: Any, *rest: Any, **options: Any) -> None:
        values = keras.ops.convert_to_numpy(keras.tree.flatten(inputs)[0]).astype(float)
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
        with suppress(Exception):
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
