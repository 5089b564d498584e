"""Interleaved lattices of positions, and the ways to mask some of them."""

import math
from functools import lru_cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from pixelaudit.core.arrays import Flags, Ints


class Lattices(NamedTuple):
    """Each position is in one of `total` lattices. The first view of an image is all of it.

    Then there is one for each way to mask as many lattices as a number in `masked`, which rise.
    """

    total: int
    masked: tuple[int, ...]

    @property
    def views(self) -> int:
        return 1 + sum(math.comb(self.total, size) for size in self.masked)

    @property
    def pixels(self) -> int:
        """The most that double masking holds against: any two such sets share a view."""
        return self.masked[-1] // 2

    def masks(self) -> Flags:
        """(views, lattices)."""
        return np.concatenate([_subsets(self.total, size) for size in (0, *self.masked)])

    def of_positions(self, height: int, width: int) -> Ints:
        """The lattice of each. Those of one lattice lie as far apart as they can."""

        def nearest(shift: int) -> int:
            steps = product(range(1, self.total + 1), range(-self.total, self.total + 1))
            return min(y * y + x * x for y, x in steps if (shift * y + x) % self.total == 0)

        rows, columns = np.indices((height, width))
        lattices: Ints = (max(range(self.total), key=nearest) * rows + columns) % self.total
        return lattices


@lru_cache(maxsize=4)
def blind_views(lattices: Lattices) -> Ints:
    """A row for each set of lattices that an attack could touch: the views that mask them all."""
    touched = _subsets(lattices.total, lattices.pixels)
    is_blind = ~(touched @ ~lattices.masks().T)
    return np.nonzero(is_blind)[1].reshape(len(touched), -1).copy()


def _subsets(total: int, size: int) -> Flags:
    chosen = np.array(list(combinations(range(total), size)), int)
    return np.asarray((chosen[:, :, None] == np.arange(total)).any(1))
