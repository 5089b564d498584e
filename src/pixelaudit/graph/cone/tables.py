"""Cached activations of the base images, and the ways to read windows of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from pixelaudit.core.arrays import Ints
from pixelaudit.graph.cone.windows import Window
from pixelaudit.graph.layers import Footprints

Axes = tuple[int, int]  # which dimensions of a tensor are its rows and columns
_NOWHERE = -(2**40)  # keeps any sum of offsets negative


class Pixel(NamedTuple):
    """One-pixel candidates: each one's base image, as a slot of the tables, and its pixel."""

    slots: torch.Tensor
    rows: torch.Tensor
    columns: torch.Tensor


class Table:
    """One feature map of every base image, with a row for each position.

    Row 0 stands for everything off the map. Spare rows at the end take a batch's own windows, so
    that one `index_select` can mix changed and cached cells.
    """

    def __init__(self, shape: tuple[int, ...], axes: Axes) -> None:
        self.axes = axes
        self.height, self.width = (shape[axis] for axis in axes)
        self.cell = tuple(size for dim, size in enumerate(shape) if dim not in (0, *axes))
        self.spare_per_candidate = 0
        self.spare_start = self._length = 0
        self.rows = torch.empty(0)

    @property
    def numbers_per_image(self) -> int:
        return self.height * self.width * math.prod(self.cell)

    def reserve(self, slots: int, candidates: int) -> None:
        self.spare_start = 1 + slots * self.height * self.width
        self._length = self.spare_start + candidates * self.spare_per_candidate

    def store(self, slots: torch.Tensor, maps: torch.Tensor) -> None:
        if not len(self.rows):
            self.rows = maps.new_empty((self._length, *self.cell))
        images = self.rows[1 : self.spare_start].view(-1, self.height, self.width, *self.cell)
        images[slots] = maps.movedim(self.axes, (1, 2))[: len(slots)]


class Grid:
    """Turns coordinates that depend on the changed pixel into a number for each cell."""

    def __init__(self, down: Ints, across: Ints, by_position: bool, device: torch.device) -> None:
        self.by_position = by_position
        self._down, self._across = (torch.as_tensor(a, device=device) for a in (down, across))

    def __call__(self, batch: Pixel, start: torch.Tensor) -> torch.Tensor:
        down = self._down.index_select(0, batch.rows).add_(start[:, None])
        across = self._across.index_select(0, batch.columns)
        if self.by_position:
            return down.T.contiguous()[:, None] + across.T.contiguous()
        return down[:, :, None] + across[:, None]


def _offsets(coordinates: Ints, length: int, stride: int) -> Ints:
    return np.where((coordinates >= 0) & (coordinates < length), coordinates * stride, _NOWHERE)


def reached_cells(window: Window, coordinates: Ints, stride: int) -> Ints:
    """The offset of each map coordinate in the window, or nowhere if the pixel cannot change it."""
    cells = coordinates - window.origin[:, None]
    is_reached = np.take_along_axis(window.is_reached, cells.clip(0, window.size - 1), axis=1)
    return _offsets(np.where(is_reached, cells, -1), window.size, stride)


class Read:
    """Gathers a table's cells at given coordinates, laid out by position or by image.

    With `changed`, the windows of the batch's own values, those replace the cached ones.
    """

    def __init__(
        self,
        table: Table,
        coordinates: Sequence[Ints],
        device: torch.device,
        by_position: bool = False,
        changed: Sequence[Window] | None = None,
        off_map: float = 0.0,
    ) -> None:
        self.table, self.off_map = table, off_map
        self._order = (2, 0, 1) if by_position else (0, 1, 2)
        down, across = coordinates
        down_offsets = _offsets(down, table.height, table.width)
        across_offsets = _offsets(across, table.width, 1)
        self._cached = Grid(down_offsets, across_offsets, by_position, device)
        self._overhangs = min(down_offsets.min(), across_offsets.min()) < 0
        if changed is not None:
            rows, columns = changed
            self._area = rows.size * columns.size
            table.spare_per_candidate = max(table.spare_per_candidate, self._area)
            inside = reached_cells(rows, down, columns.size), reached_cells(columns, across, 1)
            self._own = Grid(*inside, by_position, device)

    def indices(self, batch: Pixel) -> torch.Tensor:
        table = self.table
        return self._cached(batch, batch.slots * (table.height * table.width) + 1).clamp_(min=0)

    def __call__(self, batch: Pixel, **own: torch.Tensor | None) -> torch.Tensor:
        table, indices = self.table, self._locate(batch, **own)
        cells = table.rows.index_select(0, indices.flatten()).view(*indices.shape, *table.cell)
        return cells.movedim(self._order, (0, *table.axes))

    def sums(
        self, batch: Pixel, footprints: Footprints, **own: torch.Tensor | None
    ) -> torch.Tensor:
        """Sum pooling of what a call would give, without ever writing that out."""
        indices = self._locate(batch, **own)
        for axis, step in enumerate(footprints, start=1):
            indices = indices.unfold(axis, step.kernel, step.stride)
        sums = functional.embedding_bag(
            indices.flatten(3).flatten(0, 2), self.table.rows, mode="sum"
        )
        return sums.view(*indices.shape[:3], -1).permute(0, 3, 1, 2)

    def _locate(
        self, batch: Pixel, values: torch.Tensor | None = None, places: torch.Tensor | None = None
    ) -> torch.Tensor:
        """If `values` are packed, `places` says where each cell of the windows lies in them."""
        table, indices = self.table, self.indices(batch)
        if self._overhangs:
            table.rows[0] = self.off_map
        if values is not None:
            cells = values.movedim(table.axes, (1, 2))
            start = table.spare_start
            table.rows[start : start + math.prod(cells.shape[:3])].view(cells.shape).copy_(cells)
            starts = torch.arange(len(batch.slots), device=indices.device) * self._area
            own = self._own(batch, starts)
            if places is not None:
                own = places.take(own.clamp(min=0)).where(own >= 0, own)
            # Spare rows come last, so the larger index is the changed cell where there is one.
            indices = torch.maximum(indices, own.add_(start))
        return indices

    def write(self, batch: Pixel, values: torch.Tensor) -> None:
        """The reverse of a plain read: make these windows part of their base images."""
        table = self.table
        cells = values.movedim((0, *table.axes), self._order).reshape(-1, *table.cell)
        table.rows.index_copy_(0, self.indices(batch).flatten(), cells)


class Weigh:
    """Multiplies each cell of (N, C, H, W) windows, in place, by its row's and column's factor."""

    def __init__(self, factors: Sequence[np.typing.ArrayLike], like: torch.Tensor) -> None:
        self._down, self._across = (like.new_tensor(np.asarray(a, float)) for a in factors)

    def __call__(self, input: torch.Tensor, batch: Pixel) -> torch.Tensor:
        down, across = self._down[batch.rows], self._across[batch.columns]
        return input.mul_(down[:, None, :, None] * across[:, None, None, :])
