"""The part of a photo that a search changes, as a small image with a pixel for each cell."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from pixelaudit.core.arrays import Floats, Ints, Pixels, to_bytes
from pixelaudit.core.filter import Filter
from pixelaudit.oracle.files.resizing import along_both


class Cells(Filter):
    """From changed copies of `image` to the photo, with each cell's change on all of its pixels.

    `owners` has the cell of each row and of each column, or -1 for those that stay as they are.
    """

    def __init__(self, photo: Pixels, owners: tuple[Ints, Ints]) -> None:
        self._photo, self._owners = photo, owners
        self.sums = rows, columns = _summing(owners[0]), _summing(owners[1])
        sizes = np.outer(rows.sum(1), columns.sum(1))[..., None]
        self.area, channels = int(sizes.max()), photo.shape[2]
        planes = [along_both(rows, columns, plane[None])[0] for plane in np.dsplit(photo, channels)]
        self.image = to_bytes(np.dstack(planes) / sizes)

    def __call__(self, images: Pixels) -> Pixels:
        changes = np.subtract(images, self.image, dtype=np.int16)
        changes = np.pad(changes, ((0, 0), (0, 1), (0, 1), (0, 0)))  # for the owner -1
        photos = changes.take(self._owners[1], 2).take(self._owners[0], 1)
        photos += self._photo
        return photos.clip(0, 255, out=photos).astype(np.uint8)

    @property
    def backward(self) -> Callable[[Floats], Floats]:
        return lambda slopes: along_both(*self.sums, slopes)


def cells_along(weights: Any, most: int, is_sparse: bool, is_lossless: bool) -> Ints:
    """The cell of each of a photo's lines, from their `weights` in the model's input.

    Lines that the model never reads have none, unless compression mixes them with those that it
    does. Up to `most` lines have one each; more share them. For a few pixels, a cell is only the
    line that weighs most.
    """
    reach = abs(weights).max(axis=0).toarray().ravel()
    lines = np.flatnonzero(reach)
    if not is_lossless and not is_sparse:
        lines = np.arange(lines[0], lines[-1] + 1)
    cells = np.arange(len(lines)) // math.ceil(len(lines) / most)
    if is_sparse:
        heaviest_first = np.lexsort((-reach[lines], cells))
        cells, firsts = np.unique(cells, return_index=True)
        lines = lines[heaviest_first[firsts]]
    owners = np.full(len(reach), -1)
    owners[lines] = cells
    return owners


def _summing(owners: Ints) -> Any:
    lines = np.flatnonzero(owners >= 0)
    entries = np.ones(len(lines), np.float32), (owners[lines], lines)
    return sparse.csr_array(entries, shape=(owners.max() + 1, len(owners)))
