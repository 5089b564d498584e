"""An ONNX model as a PyTorch module, by onnx2pytorch, and checked against onnxruntime."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper
from onnx2pytorch import ConvertModel
from torch import Tensor

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.logits import TOLERANCE, TOLERANCE_AFTER_STEPS, disagreement
from pixelaudit.models.onnx_file import Session
from pixelaudit.models.outputs import Outputs
from pixelaudit.models.preprocessing import GREY_LEVELS
from pixelaudit.models.runtime import RuntimeBackend
from pixelaudit.models.signature import Signature
from pixelaudit.models.torch_module import TorchBackend

_KEEPS_ANSWER = {"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}
_ROUNDINGS = {"QuantizeLinear", "DynamicQuantizeLinear", "Round", "Floor", "Ceil", "Sign"}


def converted(backend: RuntimeBackend, output: str, probes: Pixels) -> TorchBackend:
    """It gives the scores in `output`, or those before it if that is an argmax or a ZipMap.

    Any error says why the model cannot be converted.
    """
    runtime = backend.runtime
    assert isinstance(runtime.run, Session)
    model = onnx.load_model_from_string(runtime.run.content())
    scores = _before_argmax(model.graph, output)
    _keep_only(model.graph, scores)
    _widen_halves(model.graph)
    runtime = replace(runtime, dtype=np.dtype(np.float32)) if runtime.dtype == "f2" else runtime
    model, session = _folded(model)

    def run(values: NDArray[Any]) -> Outputs:
        return {scores: session.run(None, {session.get_inputs()[0].name: values})[0]}

    reference = RuntimeBackend(replace(runtime, run=run), backend.preprocessing)
    expected = np.stack([reference(image[None])[scores].ravel() for image in probes])

    is_float = runtime.dtype.kind == "f"
    steps = backend.preprocessing
    steps = steps if is_float else GREY_LEVELS._replace(bgr=steps.bgr)
    rounds = any(node.op_type in _ROUNDINGS for node in model.graph.node)
    tolerance = TOLERANCE_AFTER_STEPS if rounds else TOLERANCE
    failure: Exception = ValueError(f"its batch is fixed at {runtime.signature.batch}")
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        for module in _modules(model, runtime.signature):
            found = TorchBackend(module, steps, channels_last=runtime.signature.layout == "nhwc")
            try:
                error = disagreement(found(probes)[""], expected)
            except Exception as problem:
                failure = problem
                continue
            if error <= tolerance:
                return found
            failure = ValueError(f"it differed from onnxruntime by {error:.1e}")
    raise failure


def _before_argmax(graph: onnx.GraphProto, output: str) -> str:
    makers = {name: node for node in graph.node for name in node.output}
    last = makers[output]
    if last.op_type == "ZipMap":
        return str(last.input[0])
    while last.op_type in _KEEPS_ANSWER and last.input[0] in makers:
        last = makers[last.input[0]]
    return last.input[0] if last.op_type == "ArgMax" else output


def _keep_only(graph: onnx.GraphProto, output: str) -> None:
    """Other outputs may need calls that cannot be converted."""
    needed = {output}
    for place in reversed(range(len(graph.node))):
        node = graph.node[place]
        if needed.isdisjoint(node.output):
            del graph.node[place]
        elif any(attribute.HasField("g") for attribute in node.attribute):
            break  # a branch or a loop reads values that it does not list
        else:
            needed.update(node.input)
    del graph.output[:]
    graph.output.add(name=output)


def _widen_halves(graph: onnx.GraphProto) -> None:
    """Half precision is slow on a CPU, and its gradients underflow."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for cast in attributes:
        if cast.name == "to" and cast.i == TensorProto.FLOAT16:
            cast.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def _folded(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Any]:
    """With each weight as a plain constant, which the converter needs; and its session.

    That runs a quantised model in floats, as the module will.
    """
    weights = {tensor.name for tensor in model.graph.initializer}
    for listed in [one for one in model.graph.input if one.name in weights]:
        model.graph.input.remove(listed)
    model.ir_version = max(model.ir_version, 4)  # before that, weights had to be inputs too
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = str(Path(folder, "folded.onnx"))
        content, providers = model.SerializeToString(), ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(content, options, providers)
        return onnx.load(path), session


def _modules(model: onnx.ModelProto, signature: Signature) -> Iterator[torch.nn.Module]:
    """Ways to take a batch of any size, the fastest first."""
    mixes_images = any(node.op_type == "DynamicQuantizeLinear" for node in model.graph.node)
    if signature.form != "one" and not mixes_images:
        yield _Batched(ConvertModel(_with_any_batch(model, signature.batch)), signature, False)
    if signature.batch in (None, 1):
        yield _Batched(ConvertModel(model), signature, True)


def _with_any_batch(model: onnx.ModelProto, batch: int | None) -> onnx.ModelProto:
    """An exporter writes a fixed batch into the shapes that it reshapes to."""
    if batch is None:
        return model
    freed = onnx.ModelProto()
    freed.CopyFrom(model)
    constants = {tensor.name: tensor for tensor in freed.graph.initializer}
    for node in freed.graph.node:
        if node.op_type == "Reshape" and node.input[-1] in constants:
            shape = numpy_helper.to_array(constants[node.input[-1]]).copy()
            if -1 not in shape:
                shape[:1] = -1
            elif shape[0] == batch:
                shape[0] = 0  # as its input has it
            del node.attribute[:]
            node.input[-1] = f"{node.output[0]} for any batch"
            freed.graph.initializer.append(numpy_helper.from_array(shape, node.input[-1]))
    return freed


class _Batched(torch.nn.Module):
    """Gives a row of scores for each image. With `is_mapped`, the network sees batches of one."""

    def __init__(self, network: torch.nn.Module, signature: Signature, is_mapped: bool) -> None:
        super().__init__()
        self.network, self._signature, self._is_mapped = network, signature, is_mapped
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        scores = torch.vmap(self._run)(images[:, None]) if self._is_mapped else self._run(images)
        return (scores if scores.is_floating_point() else scores.float()).reshape(len(images), -1)

    def _run(self, images: Tensor) -> Tensor:
        if self._signature.form != "images":
            images = images.reshape(self._signature.shape_for(images.shape))
        with warnings.catch_warnings(action="ignore"):  # about the converter's own code
            scores: Tensor = self.network(images)
        return scores
