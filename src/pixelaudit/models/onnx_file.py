"""An `.onnx` file, through onnxruntime."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, as_input_error, require_extra
from pixelaudit.core.impostors import require_no_impostor
from pixelaudit.models.outputs import Outputs
from pixelaudit.models.request import Loaded, Wanted, existing_file
from pixelaudit.models.runtime import Runtime
from pixelaudit.models.signature import read_signature

_DTYPES = {
    f"tensor({theirs})": np.dtype(ours)
    for theirs, ours in {
        **{name: name for name in ("uint8", "int8", "int32", "int64", "float16")},
        **{"float": "float32", "double": "float64"},  # noqa: PIE800
    }.items()
}


class Session:
    """Travels to another machine as the model's own bytes."""

    def __init__(self, model: Path | bytes, threads: int, zipped: dict[str, list[Any]]) -> None:
        """`zipped` has the keys of each output that is a dict for each image."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        self._model, self._zipped = model, zipped
        self.inner = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._outputs = [
            o.name
            for o in self.inner.get_outputs()
            if o.type.startswith("tensor") or o.name in zipped
        ]

    def __call__(self, values: NDArray[Any]) -> Outputs:
        arrays = self.inner.run(self._outputs, {self._input: values}) if self._outputs else []
        outputs = dict(zip(self._outputs, arrays, strict=True))
        for name in outputs.keys() & self._zipped:
            rows = [[row[key] for key in self._zipped[name]] for row in outputs[name]]
            outputs[name] = np.array(rows, np.float32)
        return outputs

    @cached_property
    def _input(self) -> str:
        return str(self.inner.get_inputs()[0].name)

    def content(self) -> bytes:
        """With the weights that it keeps in other files. The format allows 2 GB."""
        if isinstance(self._model, bytes):
            return self._model
        from pixelaudit.models.onnx_graph import whole_model

        return bytes(whole_model(self._model).SerializeToString())

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.content(), 1, self._zipped)


def load(text: str, wanted: Wanted) -> Loaded:
    require_extra("onnx", "onnx", "onnxruntime")
    from pixelaudit.models import onnx_graph

    # In a hub's cache the graph is a link, and only the link has its weights beside it.
    path = existing_file(text).absolute()
    with as_input_error(f"{text} is not a readable ONNX model", Exception):
        graph = onnx_graph.read_graph(path)
        weights, zipped = onnx_graph.external_files(graph, path), onnx_graph.zipped_classes(graph)
        if not all(file.exists() for file in weights):
            path = path.resolve()
            weights = onnx_graph.external_files(graph, path)
        for file in weights:
            if not file.is_file():
                raise InputError(f"{text} keeps its weights in {file.name}, which is not beside it")
            require_no_impostor(file)
        session, workers = Session(path, 0, zipped), 1
    if len(inputs := session.inner.get_inputs()) != 1 or inputs[0].type not in _DTYPES:
        found = ", ".join(f"{one.name} ({one.type})" for one in inputs)
        raise InputError(f"{text} must take one tensor of images, and takes {found}")
    shape = inputs[0].shape or [None] * 4  # a file need not even give its rank
    if len(shape) == 4 and not wanted.layout and not any(isinstance(n, int) for n in shape[1:]):
        wanted = replace(wanted, layout=onnx_graph.layout_of(graph, inputs[0].name))
    signature = read_signature(text, shape, wanted)
    if signature.batch:
        # A small fixed batch cannot keep several cores busy, so each core takes its own.
        session, workers = Session(path, 1, zipped), min(os.cpu_count() or 1, 8)
    runtime = Runtime(session, signature, _DTYPES[inputs[0].type], workers, files=(path, *weights))
    return Loaded(runtime, signature.framing, classes=_classes(list(zipped.values())))


def _classes(key_lists: list[list[Any]]) -> Classes | None:
    if len(key_lists) != 1 or key_lists[0] == list(range(len(key_lists[0]))):
        return None
    return Classes(len(key_lists[0]), tuple(map(str, key_lists[0])))
