"""Guesses, from the probes so far, which untried corner colour will hurt most, and where."""

from collections.abc import Collection

import numpy as np

from pixelaudit.core.arrays import Floats, Ints, Pixels
from pixelaudit.core.edits import corner_colours

_REACH = 3  # pixels to each side that one probe says something about
_MEAN_SIGMA, _SPREAD_SIGMA = 1.2, 0.7  # pixels
_OWN_POSITION = 1.6  # how much more it says about its own position than the bell would have it
_REGIONS = 16  # along each side, for the broad picture
_REGION_BLUR = 0.2  # of a side
_CROWDING = 0.65  # what a pick leaves of its neighbours' scores
_DEAD = 1e-3  # what is left of a position at which a probe changed nothing at all


def _bell(sigma: float) -> Floats:
    line = np.exp(-(np.arange(-_REACH, _REACH + 1) ** 2) / (2 * sigma**2))
    return np.outer(line, line).astype(np.float32)


def by_corner(at_zero: Floats, at_full: Floats) -> Floats:
    """Sums over channels (C, ...) of one term or the other, for each corner (corners, ...)."""
    ends = np.stack([at_zero, at_full])
    picks = corner_colours(len(at_zero)).T // 255
    total: Floats = np.add.reduce([ends[pick, channel] for channel, pick in enumerate(picks)])
    return total


class ResponseMap:
    """A response is a probe's gain over the size of its change. Harmful pixels cluster, so the
    map keeps a local mean and a local spread of responses, backed by those of the region."""

    def __init__(self, clean: Pixels, rng: np.random.Generator, one_pixel: bool) -> None:
        # The size of a change is its colour distance to this power, and a probe says this much
        # about another colour. Several pixels need only be good, and large changes of any colour
        # mostly are. A lone pixel must be the very best, so less is taken for granted.
        power, other_corner = (1.5, 0.15) if one_pixel else (2.3, 0.3)
        self._rng = rng
        height, width, channels = clean.shape
        # Spreads added to the mean where nothing near has been tried. Larger images hide more.
        self._optimism = 1.5 * max(1, height * width / 1024) ** 0.13
        planes = clean.transpose(2, 0, 1).astype(np.float32) / 255
        self._size = (by_corner(planes**2, (1 - planes) ** 2) * (3 / channels)) ** (power / 2)
        self._tried = np.where(self._size > 0, 0, -np.inf).astype(np.float32)
        self.untried = int(np.count_nonzero(self._size))
        # The jitter breaks ties by the image's own stream, and not by rounding error.
        self._weight = self._size * rng.uniform(1, 1.01, (height, width)).astype(np.float32)

        corners, padded = len(self._size), (height + 2 * _REACH, width + 2 * _REACH)
        self._means = np.zeros((2, corners, *padded), np.float32)  # weights, weighted responses
        self._spreads = np.zeros((2, *padded), np.float32)  # weights, weighted squares
        near = _bell(_MEAN_SIGMA)
        near[_REACH, _REACH] += _OWN_POSITION
        likeness = np.where(np.eye(corners), 1, other_corner).astype(np.float32)
        self._mean_stamps, self._spread_stamp = (
            likeness[:, :, None, None] * near,
            _bell(_SPREAD_SIGMA),
        )

        self._regions = np.zeros((3, _REGIONS, _REGIONS))  # counts, responses, squares
        self._region_of = [np.arange(side) * _REGIONS // side for side in (height, width)]
        steps = np.arange(_REGIONS) / _REGIONS
        self._blur = np.exp(-((steps[:, None] - steps) ** 2) / (2 * _REGION_BLUR**2))

    def grid(self, count: int) -> tuple[Ints, Ints]:
        """Positions and corners to start with: one from each of about `count` equal cells."""
        corners, height, width = self._size.shape
        down = int(np.clip(round((count * height / width) ** 0.5), 1, min(count, height)))
        across = min(count // down, width)
        rows, columns = (
            self._rng.integers(cell * side // cells, (cell + 1) * side // cells)
            for cell, side, cells in zip(
                np.indices((down, across)).reshape(2, -1),
                (height, width),
                (down, across),
                strict=True,
            )
        )
        luck = self._rng.uniform(0.3, 1.3, (corners, len(rows)))
        return rows * width + columns, (self._size[:, rows, columns] * luck).argmax(axis=0)

    def record(self, positions: Ints, corners: Ints, gains: Floats) -> None:
        rows, columns = np.divmod(positions, self._size.shape[2])
        self.untried -= int(np.count_nonzero(self._tried[corners, rows, columns] == 0))
        self._tried[corners, rows, columns] = -np.inf
        self._weight[:, rows[gains == 0], columns[gains == 0]] *= _DEAD

        responses = gains / np.maximum(self._size[corners, rows, columns], 0.2)
        # A colour that helps the model hints that another would hurt it, so it counts for more.
        squares = responses**2 * np.where(responses > 0, 0.5, 1)
        regions = self._region_of[0][rows], self._region_of[1][columns]
        for totals, amounts in zip(self._regions, (1, responses, squares), strict=True):
            np.add.at(totals, regions, amounts)
        span = 2 * _REACH + 1
        probes = (array.tolist() for array in (rows, columns, corners, responses, squares))
        for row, column, corner, response, square in zip(*probes, strict=True):
            means = self._means[:, :, row : row + span, column : column + span]
            spreads = self._spreads[:, row : row + span, column : column + span]
            means[0] += self._mean_stamps[corner]
            means[1] += self._mean_stamps[corner] * response
            spreads[0] += self._spread_stamp
            spreads[1] += self._spread_stamp * square

    def without_tried(self, scores: Floats) -> Floats:
        return scores + self._tried

    def promise(self) -> Floats:
        """An optimistic guess at each gain, as (corners, H, W); minus infinity once tried."""
        inner = (..., slice(_REACH, -_REACH), slice(_REACH, -_REACH))
        (seen, total), (near, squares) = self._means[inner], self._spreads[inner]
        overall = self._regions[2].sum() / max(self._regions[0].sum(), 1) or 1.0
        counts, sums, square_sums = self._blur @ self._regions @ self._blur
        # The small numbers are how many probes the wider estimate is worth.
        broad_mean, broad_square = (
            values.astype(np.float32)[self._region_of[0]][:, self._region_of[1]]
            for values in (sums / (counts + 1), (square_sums + 0.05 * overall) / (counts + 0.05))
        )
        spread = np.sqrt((squares + 0.75 * broad_square) / (near + 0.75))
        promise: Floats = (total + 0.06 * broad_mean) / (seen + 0.06)
        promise += self._optimism * spread / np.sqrt(1 + 2.8 * seen)
        promise *= self._weight
        promise += self._tried
        return promise


def best_apart(scores: Floats, count: int, taken: Collection[int]) -> tuple[Ints, Ints]:
    """The positions and corners of the best scores: one at each position, and few side by side."""
    best = scores.max(axis=0)
    flat = best.reshape(-1)
    flat[list(taken)] = -np.inf
    positions = []
    for _ in range(count):
        position = int(flat.argmax())
        if flat[position] == -np.inf:
            break
        positions.append(position)
        flat[position] = -np.inf
        row, column = divmod(position, best.shape[1])
        best[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] *= _CROWDING
    picked = np.array(positions, int)
    return picked, scores.reshape(len(scores), -1)[:, picked].argmax(axis=0)
