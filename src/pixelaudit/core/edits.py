"""Changes to a few pixels. A position is `row * width + column`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import TypeAlias

import numpy as np

from pixelaudit.core.arrays import Ints, Pixels

Colour: TypeAlias = tuple[int, ...]
Edit: TypeAlias = Mapping[int, Colour]


@dataclass(frozen=True, eq=False)
class Candidates:
    """Images to be scored: each is the clean image, with `base` and then its own pixels set.

    Candidates that set one pixel each are the ones that the cone evaluator is fast on.
    """

    positions: Ints  # (candidates, pixels)
    colours: Pixels  # (candidates, pixels, channels)
    base: Edit = field(default_factory=dict)
    is_distinct: bool = False  # no candidate names a position twice

    @classmethod
    def of(cls, edit: Edit, clean: Pixels) -> "Candidates":
        """One candidate: `edit` itself."""
        position = next(iter(edit), 0)
        colour = edit.get(position) or colour_at(clean, position)
        return cls(np.array([[position]]), np.array([[colour]], np.uint8), edit)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, part: slice | Ints) -> "Candidates":
        return Candidates(self.positions[part], self.colours[part], self.base, self.is_distinct)

    def edit(self, index: int) -> Edit:
        """The whole change that one candidate makes to the clean image."""
        colours = map(tuple, self.colours[index].tolist())
        return {**self.base, **dict(zip(self.positions[index].tolist(), colours, strict=True))}

    def render(self, clean: Pixels) -> Pixels:
        images = np.repeat(apply_edit(clean, self.base)[None], len(self), axis=0)
        flat = images.reshape(len(self), -1, clean.shape[-1])
        if self.is_distinct:
            flat[np.arange(len(self))[:, None], self.positions] = self.colours
            return images
        # One pixel at a time, so that the later of two at one position always wins.
        for pixel in range(self.positions.shape[1]):
            flat[np.arange(len(self)), self.positions[:, pixel]] = self.colours[:, pixel]
        return images


def apply_edit(clean: Pixels, edit: Edit) -> Pixels:
    image = np.array(clean, order="C")
    if edit:
        image.reshape(-1, image.shape[-1])[list(edit)] = list(edit.values())
    return image


def colour_at(image: Pixels, position: int) -> Colour:
    return tuple(image[divmod(position, image.shape[1])].tolist())


def corner_colours(channels: int) -> Pixels:
    """The corners of the colour cube: black and white for grey images, eight for RGB."""
    return np.array(list(product((0, 255), repeat=channels)), np.uint8)
