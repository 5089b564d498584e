"""Convolution of only the cells that each candidate reaches.

A window has the worst size over all pixels, and strides and borders leave much of it unchanged.
How much depends on the batch, which a GPU would have to tell the host, so this is for CPUs.
"""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pixelaudit.core.arrays import Ints
from pixelaudit.graph.cone.tables import Grid, Pixel, reached_cells
from pixelaudit.graph.cone.windows import Window
from pixelaudit.graph.layers import Conv, Footprint
from pixelaudit.graph.winograd import MEMORY_COST

# A product of fewer rows takes a kernel that rounds differently.
_LEAST_ROWS = 4


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (count := len(rows)) < _LEAST_ROWS:
        rows = functional.pad(rows, (0, 0, 0, _LEAST_ROWS - count))
    return functional.linear(rows, weight, bias)[:count]


def pointwise(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A 1x1 convolution of packed cells. The direct kernel would compile for each count."""
    return _multiply(input.flatten(1), weight.flatten(1), bias)[:, :, None, None]


class Packing:
    """Lays out the reached cells of a batch's windows one after another, as 1x1 maps."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._down, self._across = (torch.from_numpy(w.is_reached) for w in windows)

    def pack(self, input: Tensor, batch: Pixel) -> Tensor:
        candidates, cells = self._is_reached(batch).nonzero().unbind(1)
        count, channels, height, width = input.shape
        if (by_position := input.permute(2, 3, 0, 1)).is_contiguous():
            rows, picked = by_position, cells * count + candidates
        else:
            rows, picked = input.permute(0, 2, 3, 1), candidates * height * width + cells
        return rows.reshape(-1, channels).index_select(0, picked)[:, :, None, None]

    def places(self, batch: Pixel) -> Tensor:
        """Where `pack` puts each cell, if it is reached."""
        return self._is_reached(batch).flatten().cumsum(0) - 1

    def _is_reached(self, batch: Pixel) -> Tensor:
        return (self._down[batch.rows, :, None] & self._across[batch.columns, None]).flatten(1)


class SparseConv:
    """Filters a change tap by tap, and multiplies only where a tap lies on a reached cell."""

    def __init__(self, conv: Conv, before: Sequence[Window], after: Sequence[Window]) -> None:
        down = _under_taps(before[0], after[0], conv.footprints[0], pitch=before[1].size)
        across = _under_taps(before[1], after[1], conv.footprints[1], pitch=1)
        self._sources = [Grid(*tap, False, conv.weight.device) for tap in product(down, across)]
        self._weights = conv.weight.flatten(2).permute(2, 0, 1)
        outputs, inputs = conv.weight.shape[:2]
        products = math.prod((taps >= 0).sum() / taps.shape[1] for taps in (down, across))
        self.cost = products * (inputs * outputs + MEMORY_COST * (inputs + outputs))

    def add_to(self, total: Tensor, input: Tensor, batch: Pixel) -> Tensor:
        """Both are (N, C, H, W), with channels last in memory."""
        changes, sums = (x.permute(0, 2, 3, 1).view(-1, x.shape[1]) for x in (input, total))
        starts = torch.arange(0, len(changes), len(changes) // len(input))
        for grid, weight in zip(self._sources, self._weights, strict=True):
            sources = grid(batch, starts).flatten()
            targets = (sources >= 0).nonzero().flatten()
            reached = changes.index_select(0, sources[targets])
            sums.index_add_(0, targets, _multiply(reached, weight))
        return total


def _under_taps(before: Window, after: Window, step: Footprint, pitch: int) -> Ints:
    """The reached cell that each tap lies on, as (taps, image coordinates, output cells)."""
    starts = after.cells * step.stride - step.padding
    taps = range(0, step.extent, step.dilation)
    return np.stack([reached_cells(before, starts + tap, pitch) for tap in taps])
