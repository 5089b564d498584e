"""A classifier of 8-bit images, whatever is behind it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.filter import Filter
from pixelaudit.core.framing import Framing
from pixelaudit.core.resize import frame
from pixelaudit.core.room import Room
from pixelaudit.models.outputs import OutputKind, detect_kind, to_logits, unwrap


@dataclass(frozen=True)
class Model:
    """What `load_model` returns. `calibrated` fills in all that was left unsaid."""

    backend: Callable[[Pixels], Any]
    name: str
    framing: Framing = field(default_factory=Framing)
    classes: Classes | None = None
    output: OutputKind | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # recorded with each run
    source: Mapping[str, Any] = field(default_factory=dict)  # how to load it again
    typed: Mapping[str, Any] = field(default_factory=dict)  # the same, as a command would say it
    defence: Filter | None = None  # in front of the backend
    smallest_batch: int = 1
    is_random: bool = False
    returns_nan: bool = False  # for some plain images, though not the first
    wanted_device: str = "auto"
    room: Room = field(default_factory=Room, repr=False, compare=False)

    def raw(self, images: Pixels) -> Floats:
        """The model's own outputs for uint8 (N, H, W, C) images, a row for each."""
        images = images if self.defence is None else self.defence(images)
        return np.concatenate(self.room.fit(lambda part: self._call(images[part]), len(images)))

    def _call(self, images: Pixels) -> Floats:
        # Always a copy: the model may write into it.
        batch = np.repeat(images, self.smallest_batch if len(images) == 1 else 1, axis=0)
        scores = np.asarray(unwrap(self.backend(batch)))
        rows = np.atleast_1d(scores.squeeze())
        has_rows = len(batch) == 1 or len(rows) == len(batch)
        if scores.dtype.kind not in "biuf" or rows.ndim > min(2, len(batch)) or not has_rows:
            raise ModelError(
                f"it returned {scores.dtype} of shape {scores.shape} for {len(batch)} images, "
                "and not a row of scores for each"
            )
        rows = rows.reshape(len(batch), -1)[: len(images)]
        if rows.dtype.kind != "f" and rows.shape[1] == 1:
            raise ModelError("it returned class numbers, and not a score for each class")
        return rows.astype(np.result_type(rows.dtype, np.float32))

    def logits(self, images: Pixels) -> Floats:
        return self.as_logits(self.raw(images))

    def classify(self, images: Sequence[Pixels]) -> Floats:
        """Logits for images of any size, which are framed first."""
        framed = np.stack([frame(image, self.framing) for image in images])
        return (self if self.output else self.calibrated(framed[0])).logits(framed)

    @property
    def bare(self) -> "Model":
        """Without its defence."""
        return replace(self, defence=None)

    def as_logits(self, raw: Floats) -> Floats:
        return to_logits(raw, self.output or "logits")

    def calibrated(self, image: Pixels) -> "Model":
        """Try the model on an image of the size it will get, and learn what it returns."""
        height, width, channels = image.shape
        noise = np.random.default_rng(0).integers(256, size=image.shape, dtype=np.uint8)
        probes = np.stack([image, image, noise, np.zeros_like(image), np.full_like(image, 255)])
        try:
            raw = self.raw(probes)
        except ModelError as error:
            kind = "grey" if channels == 1 else "colour"
            about_size = re.search("size|shapes|dimension|bounds|height|width", str(error))
            hint = "; is that its size?" if about_size else ""
            raise InputError(
                f"{self.name} fails on {height}x{width} {kind} images{hint} ({error})"
            ) from error
        is_whole = (
            raw.shape[1] == 1 and raw.min() >= 0 and raw.max() > 1 and (raw == np.rint(raw)).all()
        )
        if is_whole and self.output is None:
            raise InputError(
                f"{self.name} seems to return class numbers: "
                "return its scores, or say --output logits"
            )
        if np.isnan(raw[0]).any():
            raise InputError(f"{self.name} returns NaN for the first image: check its weights")
        count = max(2, raw.shape[1])
        if self.classes is not None and self.classes.count != count:
            raise InputError(
                f"{self.name} has {count} classes, but {self.classes.count} names were given"
            )
        model = replace(self, smallest_batch=self._smallest_batch(image, raw.shape[1]))
        # Noise may be drawn for each image, or once for each call.
        repeats = (raw[0], raw[1]), (model.raw(image[None]), model.raw(image[None]))
        return replace(
            model,
            framing=replace(self.framing, size=(height, width), channels=channels),
            classes=self.classes or Classes(count),
            output=self.output or detect_kind(raw),
            is_random=not all(np.allclose(a, b, rtol=1e-3, atol=1e-4) for a, b in repeats),
            returns_nan=bool(np.isnan(raw).any()),
        )

    def _smallest_batch(self, image: Pixels, outputs: int) -> int:
        """A bare `squeeze()` makes many models fail on a batch of one."""
        try:
            return 1 if self.raw(image[None]).shape[1] == outputs else 2
        except ModelError:
            return 2
