"""Detectors: a score for each image, and a threshold above which it is flagged."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from pixelaudit.core.arrays import Flags, Floats, Pixels, channel_extremes, to_bytes
from pixelaudit.core.errors import InputError
from pixelaudit.core.logits import softmax
from pixelaudit.core.spaces import space_named
from pixelaudit.defences.filters import BitDepth, Median
from pixelaudit.defences.isolation import isolation

Images = Iterable[Pixels | Floats]  # each (H, W, C), in grey levels
_BATCH = 16


class Classifier(Protocol):
    def classify(self, images: Sequence[Pixels]) -> Floats:
        """Logits for images of any size."""
        ...


@dataclass(frozen=True, kw_only=True)
class Detector:
    name: ClassVar[str]

    threshold: float | None = None

    def score(self, images: Images) -> Floats:
        """Higher is more suspect. The images are read a few at a time."""
        waiting: Iterator[Any] = map(_checked, images)
        parts = [self._score(part) for part in iter(lambda: list(islice(waiting, _BATCH)), [])]
        return np.concatenate([np.empty(0), *parts])

    def _score(self, images: Sequence[Any]) -> Sequence[float] | Floats:
        raise NotImplementedError

    def fit(self, clean: Images, false_positive_rate: float = 0.05) -> Self:
        """A copy that flags at most that share of new clean images, on average."""
        return replace(self, threshold=threshold_for(self.score(clean), false_positive_rate))

    def flags(self, images: Images) -> Flags:
        if self.threshold is None:
            raise InputError(f"{self.name} has no threshold: fit it on clean images first")
        return self.score(images) > self.threshold

    @classmethod
    def models_among(cls, models: dict[str, Any]) -> dict[str, Any]:
        """Those that this kind of detector asks."""
        return {own.name: models[own.name] for own in fields(cls) if own.name in models}

    def as_dict(self) -> dict[str, Any]:
        settings = {k: v for k, v in vars(self).items() if not hasattr(v, "classify")}
        return {"detector": self.name, **settings}

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON, without its models."""
        try:
            Path(path).write_text(json.dumps(self.as_dict()), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error


def _checked(image: Any) -> Any:
    image = np.asarray(image)
    if image.ndim != 3 or image.shape[2] not in (1, 3):
        raise InputError(f"a detector takes several images, each (H, W, C); one is {image.shape}")
    if image.dtype.kind == "f" and 0 < image.max() <= 1 and (image % 1).any():
        raise InputError("a detector takes grey levels, 0..255, and these floats are within 0..1")
    return image


def fewest_to_fit(false_positive_rate: float) -> int:
    if not 0 < false_positive_rate < 1:
        raise InputError(f"a false-positive rate lies between 0 and 1, not {false_positive_rate}")
    return math.ceil(1 / false_positive_rate - 1e-9) - 1


def threshold_for(clean_scores: Floats, false_positive_rate: float) -> float:
    """A new clean image is as likely to take any rank, so this holds for small samples too."""
    count, needed = len(clean_scores), fewest_to_fit(false_positive_rate)
    if count < needed:
        raise InputError(
            f"a false-positive rate of {false_positive_rate:g} needs {needed} clean images to fit "
            f"on, and there are {count}"
        )
    return float(np.sort(clean_scores)[-int((count + 1) * false_positive_rate + 1e-9)])


@dataclass(frozen=True, kw_only=True)
class RangeGap(Detector):
    """How far every value stays from black and from white. Faded images have a gap."""

    name: ClassVar[str] = "range-gap"

    @classmethod
    def from_paper(cls, eps: float = 8 / 255) -> Self:
        return cls(threshold=eps * 255 - 0.01)

    def _score(self, images: Sequence[Any]) -> list[float]:
        return [min(low.min(), 255 - high.max()) for low, high in map(channel_extremes, images)]


@dataclass(frozen=True, kw_only=True)
class MidpointShift(Detector):
    """How far the middle of the first channel's range lies above mid-grey."""

    name: ClassVar[str] = "midpoint-shift"

    @classmethod
    def from_paper(cls, eps: float = 8 / 255) -> Self:
        return cls(threshold=eps * 255 / 2 - 0.01)

    def _score(self, images: Sequence[Any]) -> list[float]:
        return [(low[0] + high[0]) / 2 - 127.5 for low, high in map(channel_extremes, images)]


@dataclass(frozen=True, kw_only=True)
class ZeroCount(Detector):
    """The share of the values that are zero in `space`: in 8 bits, the level nearest to it."""

    name: ClassVar[str] = "zero-count"

    space: str = "tf"

    @classmethod
    def from_paper(cls, space: str = "tf") -> Self:
        """The paper names no threshold. This is the fewest zeros that it saw in an example."""
        return cls(space=space, threshold=14_777 / (299 * 299 * 3))

    def _score(self, images: Sequence[Any]) -> list[float]:
        space = space_named(self.space)
        return [space.zeros(image) / image.size for image in images]


@dataclass(frozen=True, kw_only=True)
class IsolatedPixel(Detector):
    """The isolation of the most isolated pixel."""

    name: ClassVar[str] = "isolated-pixel"

    def _score(self, images: Sequence[Any]) -> list[float]:
        return [float(isolation(image)[0].max()) for image in images]


@dataclass(frozen=True, kw_only=True)
class Disagreement(Detector):
    """By how many logits `other` prefers some class to the one that `model` gives."""

    name: ClassVar[str] = "disagreement"

    model: Classifier = field(repr=False)
    other: Classifier = field(repr=False)

    @classmethod
    def from_paper(cls, model: Classifier, other: Classifier) -> Self:
        return cls(model=model, other=other, threshold=0)

    def _score(self, images: Sequence[Any]) -> Floats:
        first, second = (
            model.classify(list(map(to_bytes, images))) for model in (self.model, self.other)
        )
        if first.shape != second.shape:
            raise InputError("the two models of a disagreement detector have different classes")
        is_own = np.arange(first.shape[1]) == first.argmax(axis=1, keepdims=True)
        lead: Floats = np.where(is_own, -np.inf, second).max(axis=1) - second[is_own]
        return lead


@dataclass(frozen=True, kw_only=True)
class FeatureSqueezing(Detector):
    """The most that 5 bits, a 2x2 median or non-local means moves the softmax, in L1."""

    name: ClassVar[str] = "feature-squeezing"

    model: Classifier = field(repr=False)

    def _score(self, images: Sequence[Any]) -> Floats:
        plain = list(map(to_bytes, images))
        before = softmax(self.model.classify(plain))
        moves = [
            np.abs(softmax(self.model.classify([squeeze(i[None])[0] for i in plain])) - before)
            for squeeze in (BitDepth(bits=5), Median(size=2), _non_local_means)
        ]
        largest: Floats = np.sum(moves, axis=2).max(axis=0)
        return largest


def _non_local_means(images: Pixels) -> Pixels:
    """A search window of 13, patches of 3 and a strength of 2 levels."""
    from skimage.restoration import denoise_nl_means

    planes, axis = (images, 2) if images.shape[3] == 3 else (images[..., 0], None)
    smooth = [
        denoise_nl_means(one / np.float32(255), 3, 6, 2 / 255, channel_axis=axis) for one in planes
    ]
    return to_bytes(np.reshape(smooth, images.shape) * 255)
