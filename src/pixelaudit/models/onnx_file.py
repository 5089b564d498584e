"""An `.onnx` file, through onnxruntime."""

import glob
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.errors import InputError, as_input_error, require_extra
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
_OUTPUT_TYPES = {*_DTYPES, "tensor(bool)", "tensor(string)"}


class Session:
    """Travels to another machine as the model's own bytes."""

    def __init__(self, model: Path | bytes, threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        self._model = model
        self.inner = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._outputs = [o.name for o in self.inner.get_outputs() if o.type in _OUTPUT_TYPES]

    def __call__(self, values: NDArray[Any]) -> Outputs:
        arrays = self.inner.run(self._outputs, {self._input: values}) if self._outputs else []
        return dict(zip(self._outputs, arrays, strict=True))

    @cached_property
    def _input(self) -> str:
        return str(self.inner.get_inputs()[0].name)

    def content(self) -> bytes:
        """With the weights that it keeps in other files. The format allows 2 GB."""
        if isinstance(self._model, bytes):
            return self._model
        import onnx

        return bytes(onnx.load(self._model, "protobuf").SerializeToString())

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.content(), 1)


def load(text: str, wanted: Wanted) -> Loaded:
    require_extra("onnx", "onnxruntime")

    def open_session(threads: int) -> Session:
        with as_input_error(f"{path} is not a readable ONNX model", Exception):
            return Session(path.resolve(), threads)

    path = existing_file(text)
    session, workers = open_session(0), 1
    if len(inputs := session.inner.get_inputs()) != 1 or inputs[0].type not in _DTYPES:
        found = ", ".join(f"{one.name} ({one.type})" for one in inputs)
        raise InputError(f"{path} must take one tensor of images, and takes {found}")
    signature = read_signature(text, inputs[0].shape, wanted)
    if signature.batch:
        # A small fixed batch cannot keep several cores busy, so each core takes its own.
        session, workers = open_session(1), min(os.cpu_count() or 1, 8)
    # Exporters put large weights beside the graph, as NAME.data or NAME_data.
    files = path.resolve(), *path.resolve().parent.glob(f"{glob.escape(path.name)}[._]data")
    runtime = Runtime(session, signature, _DTYPES[inputs[0].type], workers, files=files)
    return Loaded(runtime, signature.framing)
