"""All that an attack knows of its images."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pixelaudit.core.arrays import Ints
from pixelaudit.core.threat import ThreatModel
from pixelaudit.oracle.criterion import Criterion

# SplitMix64 (Steele, Lea and Flood): its increment, and the shifts and multipliers that mix it.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MIXING = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


class Streams:
    """A random stream for each image. A number is a hash of the image's key and of its place.

    So it is the same on any device and in any batch, and all of a batch's are made at once. Each
    call takes a new block of the stream, and a longer first dimension only adds to that block.
    """

    def __init__(self, keys: Tensor) -> None:
        self.keys = keys

    def uniform(self, *shape: int, rows: Tensor | None = None) -> Tensor:
        """(N, *shape), strictly between 0 and 1. With `rows`, a mask, only those move on."""
        return self._bits(shape, rows, 23).float().add_(0.5).mul_(2.0**-23)

    def normal(self, *shape: int, rows: Tensor | None = None) -> Tensor:
        values: Tensor = torch.special.ndtri(self.uniform(*shape, rows=rows))
        return values

    def integers(self, below: int, *shape: int, rows: Tensor | None = None) -> Tensor:
        return self._bits(shape, rows, 31).mul_(below).bitwise_right_shift_(31)

    def _bits(self, shape: tuple[int, ...], rows: Tensor | None, bits: int) -> Tensor:
        places = torch.arange(math.prod(shape), device=self.keys.device).view(shape)
        state = self.keys.view(-1, *[1] * len(shape)) + places * _INCREMENT
        block = (_INCREMENT * 2**32 + 2**63) % 2**64 - 2**63
        self.keys = self.keys + (block if rows is None else rows * block)
        for shift, multiplier in _MIXING:
            state.bitwise_xor_(_top_bits(state, 64 - shift)).mul_(multiplier)
        return _top_bits(state, bits)


def _top_bits(state: Tensor, bits: int) -> Tensor:
    return (state >> 64 - bits).bitwise_and_(2**bits - 1)


@dataclass
class Batch:
    """Each tensor has a row for each image. `Oracle.refill` puts new images in some rows."""

    images: Tensor  # uint8 (N, H, W, C)
    logits: Tensor  # of those clean images
    criterion: Criterion
    threat_model: ThreatModel
    random: Streams
    # Where top-k or rounded scores leave out how far behind the other classes are.
    is_rival_hidden: Tensor
    hints: list[Ints | None]  # see `Search.hints`
    # With `target=all`, a dict for each image that the searches for its targets share.
    shared: list[dict[str, Any]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.images)

    @property
    def clean(self) -> Tensor:
        """The images as floats in grey levels, to which a perturbation is added."""
        return self.images.float()

    def nearest_rivals(self) -> Tensor:
        """(N, rivals): the wrong classes, nearest first. It is for untargeted attacks."""
        return self.criterion.nearest_rivals(self.logits)
