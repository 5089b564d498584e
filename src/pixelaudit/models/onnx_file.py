"""An `.onnx` file, through onnxruntime."""

import os

import numpy as np

from pixelaudit.core.errors import InputError, one_line
from pixelaudit.core.limits import require_extra
from pixelaudit.models.request import Loaded, Wanted, existing_file
from pixelaudit.models.runtime import Runtime, scores_among
from pixelaudit.models.signature import read_signature

_DTYPES = {
    f"tensor({theirs})": np.dtype(ours)
    for theirs, ours in {
        **{name: name for name in ("uint8", "int8", "int32", "int64", "float16")},
        **{"float": "float32", "double": "float64"},  # noqa: PIE800
    }.items()
}


def load(text: str, wanted: Wanted) -> Loaded:
    require_extra("onnx", "onnxruntime")
    import onnxruntime

    def open_session(threads: int) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads
        try:
            return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise InputError(f"{path} is not a readable ONNX model ({one_line(error)})") from error

    path = existing_file(text)
    session, workers = open_session(0), 1
    if len(inputs := session.get_inputs()) != 1 or inputs[0].type not in _DTYPES:
        found = ", ".join(f"{one.name} ({one.type})" for one in inputs)
        raise InputError(f"{path} must take one tensor of images, and takes {found}")
    signature = read_signature(text, inputs[0].shape, wanted)
    if signature.batch:
        # A small fixed batch cannot keep several cores busy, so each core takes its own.
        session, workers = open_session(1), min(os.cpu_count() or 1, 8)
    floats = [
        o.name for o in session.get_outputs() if _DTYPES.get(o.type, np.dtype(int)).kind == "f"
    ]
    outputs, key = [scores_among(text, floats)], inputs[0].name
    runtime = Runtime(
        lambda values: session.run(outputs, {key: values})[0],
        signature,
        _DTYPES[inputs[0].type],
        workers,
    )
    return Loaded(runtime, signature.framing)
