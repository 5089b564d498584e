"""Keras 2 models, run by tf-keras on TensorFlow, with TensorFlow's gradients."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pixelaudit.core.errors import InputError, as_input_error, require_extra
from pixelaudit.models.keras2_config import code_in
from pixelaudit.models.outputs import named_outputs
from pixelaudit.models.signature import Signature


def read_keras2(path: Path, config: Any, trust: bool) -> Any:
    """`config` is None for a SavedModel, whose graph can do anything."""
    code = "a TensorFlow graph" if config is None else code_in(config)
    if code and not trust:
        raise InputError(f"{path} holds code, in {code}: --trust lets it run")
    try:
        require_extra("keras2", "tf_keras")
    except InputError as error:
        raise InputError(f"{path} is from Keras 2, and {error}") from None
    advice = "if it has custom layers, build the model in file.py:factory"
    with (
        as_input_error(f"tf-keras cannot load {path}", Exception, advice=advice),
        warnings.catch_warnings(action="ignore"),  # about TensorFlow's own code
    ):
        import tf_keras

        return tf_keras.models.load_model(str(path), compile=False, safe_mode=not trust)


class Keras2Module(torch.nn.Module):
    def __init__(self, model: Any, signature: Signature) -> None:
        import tensorflow as tf

        super().__init__()
        self._model, self._signature = model, signature
        # Tracing makes a call several times faster. AutoGraph would only add warnings.
        traced = tf.function(autograph=False, reduce_retracing=True)
        self.outputs_of, self.gradient_of = traced(self._outputs), traced(self._gradient)
        # A run recognises a module by its state.
        weights = np.concatenate([np.ravel(array) for array in (0, *model.get_weights())])
        self.register_buffer("weights", torch.from_numpy(weights).float())

    def __reduce__(self) -> tuple[Any, ...]:
        return Keras2Module, (self._model, self._signature)

    def _outputs(self, inputs: Any) -> dict[str, Any]:
        outputs = self._model(inputs, training=False)
        if isinstance(outputs, list | tuple):
            names = getattr(self._model, "output_names", None) or range(len(outputs))
            outputs = dict(zip(names, outputs, strict=True))
        return named_outputs(outputs)

    def _gradient(self, inputs: Any, upstream: dict[str, Any]) -> Any:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = self._outputs(inputs)
        targets = [outputs[name] for name in upstream]
        return tape.gradient(targets, inputs, list(upstream.values()), unconnected_gradients="zero")

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        images = images.reshape(self._signature.shape_for(images.shape))
        outputs = self.outputs_of(images.numpy(force=True))
        return {
            name: _Output.apply(images, self, name, output.numpy())
            for name, output in outputs.items()
        }


class _Output(torch.autograd.Function):
    """One of TensorFlow's outputs, joined to PyTorch's autograd."""

    @staticmethod
    def forward(
        context: Any, images: torch.Tensor, module: Keras2Module, name: str, values: Any
    ) -> torch.Tensor:
        context.save_for_backward(images)
        context.module, context.output_name = module, name
        return torch.from_numpy(values).to(images.device)

    @staticmethod
    def backward(context: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
        [images] = context.saved_tensors
        weights = {context.output_name: upstream.numpy(force=True)}
        gradient = context.module.gradient_of(images.numpy(force=True), weights)
        return torch.from_numpy(gradient.numpy()).to(images.device), None, None, None
