"""A `.tflite` file, through LiteRT."""

import os
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.errors import InputError, as_input_error, require_extra
from pixelaudit.models.outputs import Outputs
from pixelaudit.models.request import Loaded, Wanted, existing_file
from pixelaudit.models.runtime import Runtime
from pixelaudit.models.signature import read_signature

# An input that is quantised over one of these has one step for each grey level.
_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255), (-128, 127))


class _Interpreters:
    """Takes and gives real numbers, however it is quantised. Each thread has its own."""

    def __init__(self, content: bytes) -> None:
        self._content, self._threads = content, threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Interpreters, (self._content,)

    @property
    def own(self) -> Any:
        from ai_edge_litert.interpreter import Interpreter

        if not hasattr(self._threads, "interpreter"):
            interpreter = Interpreter(model_content=self._content, num_threads=1)
            interpreter.allocate_tensors()
            self._threads.interpreter = interpreter
        return self._threads.interpreter

    def __call__(self, values: NDArray[Any]) -> Outputs:
        interpreter = self.own
        [declared] = interpreter.get_input_details()
        if tuple(declared["shape"]) != values.shape:
            interpreter.resize_tensor_input(declared["index"], values.shape, strict=True)
            interpreter.allocate_tensors()
        step, zero = declared["quantization"]
        if step:
            limits = np.iinfo(declared["dtype"])
            values = np.rint(values / step + zero).clip(limits.min, limits.max)
        interpreter.set_tensor(declared["index"], values.astype(declared["dtype"], copy=False))
        interpreter.invoke()
        outputs = {}
        for output in interpreter.get_output_details():
            array, (step, zero) = interpreter.get_tensor(output["index"]), output["quantization"]
            outputs[output["name"]] = (array.astype(np.float32) - zero) * step if step else array
        return outputs


def load(text: str, wanted: Wanted) -> Loaded:
    require_extra("tflite", "ai_edge_litert")
    path = existing_file(text)
    run = _Interpreters(path.read_bytes())
    with as_input_error(f"{path} is not a TFLite model that LiteRT can run", Exception):
        inputs = run.own.get_input_details()
    if len(inputs) != 1:
        raise InputError(f"{path} takes {len(inputs)} inputs, and not one batch of images")
    [declared] = inputs
    # The batch stays as the file has it: another size would rebuild the interpreter's plan.
    shape = [int(declared["shape"][0]), *declared["shape_signature"][1:].tolist()]
    signature = read_signature(text, shape, wanted)
    is_quantised = bool(declared["quantization"][0])
    dtype = np.dtype(np.float32 if is_quantised else declared["dtype"])
    is_stated = bool(wanted.preprocessing.keys() - {"bgr"})
    own = _as_bytes(text, declared) if is_quantised and not is_stated else {}
    runtime = Runtime(run, signature, dtype, min(os.cpu_count() or 1, 8), files=(path.resolve(),))
    return Loaded(runtime, signature.framing, own)


def _as_bytes(name: str, declared: dict[str, Any]) -> dict[str, float]:
    """The preprocessing that hands a quantised input the pixels as they are."""
    (step, zero), limits = declared["quantization"], np.iinfo(declared["dtype"])
    low, high = step * (limits.min - zero), step * (limits.max - zero)
    is_plain = any(np.allclose((low, high), ends, 0, np.ptp(ends) / 50) for ends in _PIXEL_RANGES)
    if limits.bits != 8 or not is_plain:
        raise InputError(
            f"{name} takes {limits.dtype} values that stand for {low:.3g}..{high:.3g}, which does "
            "not show how its pixels are scaled: give --mean and --std, or --preset"
        )
    return {"scale": 255, "mean": zero - limits.min, "std": 1 / step}
