"""Candidates that differ from a base image in a few pixels."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pixelaudit.oracle.criterion import Criterion


class Edits(NamedTuple):
    """A position is `row * width + column`."""

    bases: Tensor  # uint8 (slots, H, W, C)
    slots: Tensor  # (M,): each candidate's base
    positions: Tensor  # (M, pixels)
    colours: Tensor  # uint8 (M, pixels, C)

    @classmethod
    def none(cls, bases: Tensor, slots: Tensor) -> "Edits":
        """The bases themselves."""
        return cls(bases, slots, torch.zeros_like(slots)[:, None], bases[:, 0, :1][slots])

    def part(self, rows: Tensor | slice) -> "Edits":
        return Edits(self.bases, self.slots[rows], self.positions[rows], self.colours[rows])

    def render(self) -> Tensor:
        images = self.bases.index_select(0, self.slots)
        images.flatten(1, 2).scatter_(
            1, self.positions[..., None].expand_as(self.colours), self.colours
        )
        return images


class EditScorer(Protocol):
    def load(self, slots: Tensor, images: Tensor, logits: Tensor) -> None:
        """Says that these slots now belong to other clean images."""

    def score(self, edits: Edits, criterion: Criterion) -> Tensor:
        """Logits (M, classes). `criterion` has a row for each slot."""


def colours_at(images: Tensor, positions: Tensor) -> Tensor:
    """(N, Q, C), for images (N, H, W, C) and positions (N, Q). A negative one reads the first."""
    places = positions.clamp_min(0)[..., None].expand(-1, -1, images.shape[3])
    return images.flatten(1, 2).gather(1, places)


def differing(images: Tensor, others: Tensor) -> Tensor:
    """(N, positions): where two batches differ. Channel by channel is far faster than `any`."""
    first, *rest = (images != others).flatten(1, 2).unbind(2)
    for channel in rest:
        first = first | channel
    return first


def are_valid_edits(bases: Tensor, positions: Tensor, colours: Tensor, clean: Tensor) -> bool:
    """`positions` is (N, Q, pixels). A candidate whose first is negative is none."""
    count, height, width, channels = clean.shape
    if (bases.shape, bases.dtype) != (clean.shape, clean.dtype) or colours.is_floating_point():
        return False
    if colours.shape != (*positions.shape, channels) or len(positions) != count:
        return False
    is_inside = (positions >= 0) & (positions < height * width)
    return bool((is_inside | (positions[..., :1] < 0)).all())
