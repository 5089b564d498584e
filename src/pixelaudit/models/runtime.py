"""A model outside PyTorch that takes one array: an ONNX session, a server, or Keras elsewhere."""

import hashlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.models.model import Model
from pixelaudit.models.outputs import Outputs
from pixelaudit.models.preprocessing import Preprocessing
from pixelaudit.models.provenance import Provenance
from pixelaudit.models.signature import Signature


class ServerDownError(ModelError):
    """A request went unanswered through all of its retries."""


@dataclass(frozen=True)
class Runtime:
    run: Callable[[NDArray[Any]], Outputs]
    signature: Signature
    dtype: np.dtype[Any]
    workers: int = 1  # calls at once
    max_batch: int | None = None
    files: tuple[Path, ...] = ()  # that hold its weights
    max_bytes: int | None = None  # of a call's input, unless one image is more


class RuntimeBackend:
    def __init__(self, runtime: Runtime, preprocessing: Preprocessing) -> None:
        self.runtime, self.preprocessing = runtime, preprocessing
        mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
        self._gain, self._offset = preprocessing.scale / 255 / std, -mean / std
        self._pool = ThreadPoolExecutor(runtime.workers)

    def __reduce__(self) -> tuple[Any, ...]:
        return RuntimeBackend, (self.runtime, self.preprocessing)

    def one_at_a_time(self) -> "RuntimeBackend":
        signature = replace(self.runtime.signature, batch=1)
        return RuntimeBackend(replace(self.runtime, signature=signature), self.preprocessing)

    def weights_digest(self) -> str | None:
        digests = []
        for file in self.runtime.files:
            with file.open("rb") as content:
                digests.append(hashlib.file_digest(content, "sha256").hexdigest())
        return " ".join(digests) or None

    def __call__(self, images: Pixels) -> Outputs:
        runtime = self.runtime
        size = runtime.signature.batch or runtime.max_batch or len(images)
        if runtime.max_bytes and not runtime.signature.batch:
            size = min(size, max(runtime.max_bytes // (images[0].size * runtime.dtype.itemsize), 1))
        calls = -(-len(images) // size)
        share = size * -(-calls // runtime.workers)
        if share >= len(images):
            return self._in_turn(images, size)
        shares = [images[start : start + share] for start in range(0, len(images), share)]
        return _joined(list(self._pool.map(self._in_turn, shares, [size] * len(shares))))

    def _in_turn(self, images: Pixels, size: int) -> Outputs:
        run, signature, count = self.runtime.run, self.runtime.signature, len(images)
        if signature.batch and count % size:
            images = np.resize(images, (count + -count % size, *images.shape[1:]))
        # Small calls are prepared together. A server's are not, so that it never waits for long.
        step = size if self.runtime.max_batch else len(images)
        prepared = (self._inputs(images[at : at + step]) for at in range(0, len(images), step))
        parts = (some[at : at + size] for some in prepared for at in range(0, len(some), size))
        replies = [_by_image(run(p.reshape(signature.shape_for(p.shape))), len(p)) for p in parts]
        return {name: output[:count] for name, output in _joined(replies).items()}

    def _inputs(self, images: Pixels) -> NDArray[Any]:
        dtype, is_planar = self.runtime.dtype, self.runtime.signature.layout == "nchw"
        images = images[..., ::-1] if self.preprocessing.bgr else images
        laid_out = images.transpose(0, 3, 1, 2) if is_planar else images
        if dtype.kind != "f":
            return np.ascontiguousarray(laid_out, dtype)
        values = np.ascontiguousarray(laid_out, np.result_type(dtype, np.float32))
        # Whole rows at a time: NumPy is slow along an axis of three.
        rows = values.reshape(*values.shape[:2], -1)
        _, _, width, channels = images.shape
        for apply, constants in ((np.multiply, self._gain), (np.add, self._offset)):
            each = np.broadcast_to(constants, channels).astype(values.dtype)
            apply(rows, each[:, None] if is_planar else np.tile(each, width), out=rows)
        return values.astype(dtype, copy=False)


def wrap_runtime(runtime: Runtime, name: str, given: Mapping[str, Any]) -> Model:
    framing = runtime.signature.framing
    provenance = Provenance(layout=runtime.signature.layout, dtype=runtime.dtype.name)
    preprocessing = Preprocessing.checked(given, framing.channels)
    if runtime.dtype.kind == "f":
        provenance = replace(provenance, preprocessing=preprocessing)
    elif runtime.dtype == np.int8 or runtime.dtype.kind not in "iu":
        raise InputError(f"{name} takes {runtime.dtype} values, and not floats or grey levels")
    elif preprocessing.mean != [0] or preprocessing.std != [1] or given.get("scale", 255) != 255:
        raise InputError(f"{name} takes raw {runtime.dtype} pixels: drop mean, std and scale")
    if preprocessing.needs_colour:
        framing = replace(framing, channels=3)
    return Model(RuntimeBackend(runtime, preprocessing), name, framing, provenance=provenance)


def _by_image(outputs: Outputs, count: int) -> Outputs:
    """The outputs that have an entry for each of `count` images, with that axis first."""
    found = {}
    for name, output in outputs.items():
        if output.shape[:1] == (count,):
            found[name] = output
        elif count == 1:
            found[name] = output[None]
        elif output.ndim == 1 and output.size % count == 0:
            found[name] = output.reshape(count, -1)
    if not found:
        shapes = ", ".join(str(output.shape) for output in outputs.values()) or "nothing"
        raise ModelError(f"it returned {shapes} for {count} images, and not a row for each")
    return found


def _joined(replies: list[Outputs]) -> Outputs:
    """Calls may differ in the outputs that they give, and in their order."""
    shared = (name for name in replies[0] if all(name in reply for reply in replies))
    return {name: np.concatenate([reply[name] for reply in replies]) for name in shared}
