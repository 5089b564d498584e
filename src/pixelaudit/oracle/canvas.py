"""Shows an attack only the region that it may change, and the model the whole image."""

import numpy as np
from torch import Tensor

from pixelaudit.core.arrays import Ints
from pixelaudit.core.region import Region
from pixelaudit.oracle.edits import Edits


class Canvas:
    """`images` are a batch's whole clean ones. Without a region, all passes through unchanged."""

    def __init__(self, images: Tensor, region: Region | None) -> None:
        self.images, self._region = images, region

    def cropped(self, images: Tensor) -> Tensor:
        region = self._region
        return images if region is None else images[:, region.rows, region.columns].contiguous()

    def whole(self, crops: Tensor, rows: Tensor | slice) -> Tensor:
        """The images of these rows, with `crops` pasted in. Autograd can follow it."""
        if (region := self._region) is None:
            return crops
        images = self.images[rows].to(crops.dtype, copy=True)
        images[:, region.rows, region.columns] = crops
        return images

    def whole_edits(self, edits: Edits) -> Edits:
        if (region := self._region) is None:
            return edits
        rows, columns = edits.positions // region.width, edits.positions % region.width
        positions = (rows + region.top) * self.images.shape[2] + columns + region.left
        return edits._replace(bases=self.whole(edits.bases, slice(None)), positions=positions)

    def cropped_hints(self, hints: Ints | None) -> Ints | None:
        """A pixel outside the region gets the position -1, which stands for no candidate."""
        if (region := self._region) is None or hints is None:
            return hints
        places = np.full(self.images.shape[1:3], -1)
        inside = places[region.rows, region.columns]
        inside[:] = np.arange(inside.size).reshape(inside.shape)
        return np.column_stack([places.ravel()[hints[:, 0]], hints[:, 1:]])
