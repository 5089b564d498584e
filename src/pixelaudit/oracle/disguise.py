"""Keeps an attack's pixels from standing out, for a defence that removes those that do."""

import torch
from torch import Tensor

from pixelaudit.defences.isolation import within_neighbours
from pixelaudit.oracle.edits import colours_at


class Disguise:
    """Dims colours until they are no more isolated than `limit` in the clean images."""

    def __init__(self, clean: Tensor, limit: float) -> None:
        ranges = within_neighbours(clean.numpy(force=True))
        self._low, self._high = (torch.from_numpy(ends).to(clean.device) for ends in ranges)
        self._clean, self._limit = clean, limit

    def images(self, images: Tensor) -> Tensor:
        if images is self._clean:
            return images
        is_changed = (images != self._clean).any(3, keepdim=True)
        return self._dimmed(images, self._low, self._high).where(is_changed, images)

    def colours(self, positions: Tensor, colours: Tensor) -> Tensor:
        """A clean colour stays as it is: that is how an attack takes a pixel back."""
        clean, low, high = (
            colours_at(images, positions.flatten(1)).view_as(colours)
            for images in (self._clean, self._low, self._high)
        )
        return self._dimmed(colours, low, high).where((colours != clean).any(3, True), colours)

    def _dimmed(self, colours: Tensor, low: Tensor, high: Tensor) -> Tensor:
        nearest = colours.clamp(low, high)
        excess = colours.double() - nearest
        length = excess.square().sum(-1, keepdim=True).sqrt().clamp_min(1)
        return (nearest + (excess * (self._limit / length).clamp_max(1)).trunc()).byte()
