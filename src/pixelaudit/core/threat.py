"""Threat models: how a perturbation is measured, and how large it may be.

A `limit` is a number of pixels, or a norm on the 0..1 scale. The methods that take tensors work on
batches (N, H, W, C) in grey levels. They use only the tensors' own methods, so reading a run does
not import PyTorch.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import numpy as np

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.upload import Upload

if TYPE_CHECKING:
    from torch import Tensor

Norm = Literal["pixels", "linf", "l2"]
NORM_NAMES = {"linf": "L-inf", "l2": "L2"}
TINY = 1e-30
# 8/255 in float32, times 255, is not quite 8.
_DUST = 1e-5
_BISECTIONS = 6


class Norms(NamedTuple):
    """Of the perturbation between two 8-bit images."""

    pixels: int  # positions that differ
    linf: float
    l2: float

    @classmethod
    def between(cls, clean: Pixels, changed: Pixels) -> "Norms":
        gaps = np.maximum(clean, changed) - np.minimum(clean, changed)
        squares = np.square(gaps, dtype=np.uint16).sum(dtype=np.int64)
        pixels = np.count_nonzero(np.bitwise_or.reduce(np.moveaxis(gaps, -1, 0).copy()))
        return cls(int(pixels), int(gaps.max()) / 255, math.sqrt(squares) / 255)


@dataclass(frozen=True)
class ThreatModel:
    """With an `upload`, the limit holds on the full-size photo, before it is saved as that."""

    limit: float | None  # None to look for the smallest perturbation
    upload: Upload | None = None
    norm: ClassVar[Norm]

    def __str__(self) -> str:
        return self.budget + ("" if self.upload is None else f" in a {self.upload} file")

    @property
    def budget(self) -> str:
        """The norm and the limit, in words."""
        raise NotImplementedError

    def within(self, limit: float | None) -> "ThreatModel":
        return replace(self, limit=limit)

    def admits(self, norms: Norms) -> bool:
        return self.limit is None or getattr(norms, self.norm) <= self.limit

    @property
    def radius(self) -> float:
        """The limit in the unit of `size`."""
        return math.inf if self.limit is None else round(self.limit * 255, 9)

    def size(self, delta: "Tensor") -> "Tensor":
        """The norm of each perturbation, as (N,)."""
        raise NotImplementedError

    def distance(self, clean: "Tensor", adversarial: "Tensor") -> "Tensor":
        return self.size(adversarial.float() - clean.float())

    def project(self, delta: "Tensor", clean: "Tensor") -> "Tensor":
        """A perturbation near `delta` that keeps to the limit, and the image to 0..255."""
        raise NotImplementedError

    def quantise(self, delta: "Tensor", clean: "Tensor") -> "Tensor":
        """A projected perturbation in whole grey levels, and still within the limit."""
        return delta.round()

    def steepest(self, gradient: "Tensor") -> "Tensor":
        """The step of size one that raises a loss with this gradient most."""
        return gradient.sign()


class L0(ThreatModel):
    """All channels of a position count as one pixel."""

    norm = "pixels"

    @property
    def budget(self) -> str:
        return f"{self.limit:,.10g} pixel{'' if self.limit == 1 else 's'}"

    @property
    def radius(self) -> float:
        return math.inf if self.limit is None else self.limit

    def size(self, delta: "Tensor") -> "Tensor":
        return delta.any(3).sum((1, 2))

    def project(self, delta: "Tensor", clean: "Tensor") -> "Tensor":
        delta = in_range(delta, clean)
        lengths = delta.square().sum(3).flatten(1)
        kept = lengths.topk(int(min(self.radius, lengths.shape[1]))).indices
        return delta * (lengths * 0).scatter(1, kept, 1).view(*delta.shape[:3], 1)


class Linf(ThreatModel):
    norm = "linf"

    @property
    def budget(self) -> str:
        return f"L-inf {(self.limit or 0) * 255:.4g}/255"

    def size(self, delta: "Tensor") -> "Tensor":
        return delta.abs().amax((1, 2, 3))

    def project(self, delta: "Tensor", clean: "Tensor") -> "Tensor":
        return in_range(delta.clamp(-self.radius, self.radius), clean)


class L2(ThreatModel):
    norm = "l2"

    @property
    def budget(self) -> str:
        return f"L2 {self.limit or 0:.4g}"

    def size(self, delta: "Tensor") -> "Tensor":
        return total(delta.square()).sqrt()

    def steepest(self, gradient: "Tensor") -> "Tensor":
        # Scaled first: the squares of a faint gradient would underflow.
        scaled = gradient / per_image(gradient.abs().amax((1, 2, 3)).clamp_min(TINY))
        return scaled / per_image(self.size(scaled).clamp_min(TINY))

    def project(self, delta: "Tensor", clean: "Tensor") -> "Tensor":
        # Clipping comes first, so that none of the radius is spent outside the range.
        delta = in_range(delta, clean)
        return delta * per_image((self.radius / self.size(delta).clamp_min(TINY)).clamp_max(1))

    def quantise(self, delta: "Tensor", clean: "Tensor") -> "Tensor":
        """The perturbation in whole grey levels that points most the same way, and is no longer.

        Plain rounding would lengthen a large one, and wipe out a faint one. This rounds a multiple
        of it, and bisects for the largest multiple that fits.
        """
        length = self.size(delta).clamp_min(TINY)
        # The slack keeps a whole length whole. Past 2**23, float32 cannot count single levels.
        most = self.radius**2 * (1 if self.radius**2 < 2**23 else 1 - 1e-4)
        room = (length.square() * (1 + 2e-6)).floor().clamp_max(np.floor(most))
        sizes, reach = delta.abs(), (255 - clean).where(delta > 0, clean)

        def rounded(multiple: "Tensor") -> "Tensor":
            return (sizes * per_image(multiple)).round_().clamp_max_(reach)

        # Rounding at most doubles a value, and takes at most a half from it.
        fits = length.new_full(length.shape, 0.5)
        too_long = 1 + 0.51 * math.sqrt(math.prod(sizes.shape[1:])) / length.clamp_min(1)
        for _ in range(_BISECTIONS):
            middle = (fits * too_long).sqrt()
            is_short = total(rounded(middle).square_()) <= room
            fits, too_long = middle.where(is_short, fits), too_long.where(is_short, middle)
        # What is left goes to the values between the two, which are many if they tie.
        short, long = rounded(fits), rounded(too_long)
        extra = (long.square() - short.square()).flatten(1).cumsum(1).view_as(short)
        return long.where(extra <= per_image(room - total(short.square())), short) * delta.sign()


_KINDS: dict[Norm, type[ThreatModel]] = {kind.norm: kind for kind in (L0, Linf, L2)}


def threat_model(norm: Norm, limit: float | None, upload: Upload | None = None) -> ThreatModel:
    return _KINDS[norm](limit, upload)


def threat_model_for_eps(norm: Norm, eps: float, upload: Upload | None = None) -> ThreatModel:
    """L-inf moves in whole grey levels, so its limit is the last one within `eps`."""
    levels = round(eps * 255) if is_whole_levels(eps) else eps * 255
    return threat_model(norm, (math.floor(levels) if norm == "linf" else levels) / 255, upload)


def is_whole_levels(eps: float) -> bool:
    return abs(eps * 255 - round(eps * 255)) <= _DUST


def eps_text(eps: float) -> str:
    """8/255 where that is exact, and a decimal otherwise."""
    levels = round(eps * 255)
    return f"{levels}/255" if is_whole_levels(eps) and levels % 255 else f"{eps:.10g}"


def in_range(delta: "Tensor", clean: "Tensor") -> "Tensor":
    return delta.clamp(-clean, 255 - clean)


def per_image(values: "Tensor") -> "Tensor":
    """One value for each image, shaped to broadcast over a batch."""
    return values.view(-1, 1, 1, 1)


def total(values: "Tensor") -> "Tensor":
    """Each image's sum. In two stages, threads share it out alike whatever the number of images."""
    return values.flatten(2).sum(2).sum(1)
