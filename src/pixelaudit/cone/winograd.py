"""Stride-1 convolution of small maps with fewer multiplications.

Convolving m values with k weights is a product of polynomials, so m + k - 1 multiplications
are enough where the direct way takes m * k. In two dimensions that saves a factor of three to
six. Evaluating and interpolating are small matrix products over all channels and images at
once, which is why maps are laid out (row, column, image, channel) here.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from pixelaudit.core.arrays import Floats

# With the point at infinity these make eight. More would cost float32 too many digits.
_POINTS = (0, 1, -1, 2, -0.5, -2, 0.5)
MAX_POINTS = len(_POINTS) + 1
# Writing one number and reading it back takes about as long as this many multiply-adds.
MEMORY_COST = 32
# The same for fetching one weight from main memory, which the images of a batch share.
WEIGHT_COST = 20


def _evaluation(points: int, terms: int) -> Floats:
    """The matrix that evaluates a polynomial of `terms` coefficients at `points` points."""
    finite = np.vander(np.array(_POINTS[: points - 1], float), terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])


@dataclass(frozen=True)
class Tiling:
    """One axis of a convolution, cut into tiles whose results overlap and are added."""

    length: int
    kernel: int
    dilation: int
    padding: int
    tile: int

    @property
    def points(self) -> int:
        return self.tile + self.kernel - 1

    @property
    def outputs(self) -> int:
        return self.length + 2 * self.padding - self.dilation * (self.kernel - 1)

    @cached_property
    def starts(self) -> list[int]:
        return [i for i in range(self.length) if i // self.dilation % self.tile == 0]

    @property
    def products(self) -> int:
        return len(self.starts) * self.points

    def matrices(self) -> tuple[Floats, Floats, Floats]:
        """Input to points (tiles, points, length), kernel to points, and points to output."""
        at_points = _evaluation(self.points, self.tile)
        coefficients = np.linalg.inv(_evaluation(self.points, self.points))
        cropped = self.dilation * (self.kernel - 1) - self.padding
        spread = np.zeros((len(self.starts), self.points, self.length))
        collect = np.zeros((len(self.starts), self.points, self.outputs))
        for tile, start in enumerate(self.starts):
            for term in range(self.points):
                index = start + term * self.dilation
                if term < self.tile and index < self.length:
                    spread[tile, :, index] = at_points[:, term]
                if 0 <= index - cropped < self.outputs:
                    collect[tile, :, index - cropped] = coefficients[term]
        # Networks correlate, so the kernel's coefficients are its weights reversed.
        return spread, _evaluation(self.points, self.kernel)[:, ::-1], collect


def tilings(length: int, kernel: int, dilation: int, padding: int) -> list[Tiling]:
    largest = min(length, MAX_POINTS + 1 - kernel) if kernel > 1 else 1
    return [Tiling(length, kernel, dilation, padding, tile) for tile in range(1, largest + 1)]


def cost(rows: Tiling, columns: Tiling, inputs: int, outputs: int, batch: int) -> float:
    """Time for one image, in multiply-adds."""
    products = rows.products * columns.products
    spreading = rows.products * columns.length * (rows.length + MEMORY_COST)
    spreading += products * (columns.length + MEMORY_COST)
    collecting = products * MEMORY_COST
    collecting += rows.products * columns.outputs * (columns.products + MEMORY_COST)
    collecting += rows.outputs * columns.outputs * rows.products
    fetching = rows.products * columns.points * WEIGHT_COST / batch
    return (products + fetching) * inputs * outputs + spreading * inputs + collecting * outputs


class Workspace:
    """Two buffers that all layers share: fresh large tensors are paid for in page faults."""

    def __init__(self) -> None:
        self._buffers = [torch.empty(0), torch.empty(0)]

    def take(self, which: int, like: torch.Tensor, *shape: int) -> torch.Tensor:
        size = math.prod(shape)
        if self._buffers[which].numel() < size:
            self._buffers[which] = like.new_empty(size)
        return self._buffers[which][:size].view(shape)


class WinogradKernel:
    def __init__(
        self, weight: torch.Tensor, rows: Tiling, columns: Tiling, workspace: Workspace
    ) -> None:
        self.rows, self.columns, self.workspace = rows, columns, workspace
        spread_y, kernel_y, collect_y = rows.matrices()
        spread_x, kernel_x, collect_x = columns.matrices()
        # Rows go by tile and then point, columns by point and then tile: the points of one row
        # of tiles then lie together, and each point's tiles form one matrix.
        spread_x, collect_x = spread_x.swapaxes(0, 1), collect_x.swapaxes(0, 1)

        def matrix(values: Floats, transposed: bool = False) -> torch.Tensor:
            flat = values.reshape(-1, values.shape[-1])
            return weight.new_tensor((flat.T if transposed else flat).copy())

        self._spread_y, self._collect_y = matrix(spread_y), matrix(collect_y, transposed=True)
        self._spread_x = matrix(spread_x).expand(rows.products, -1, -1)
        self._collect_x = matrix(collect_x, transposed=True).expand(rows.products, -1, -1)
        self._kernel_to_points, self._taps = matrix(np.kron(kernel_y, kernel_x)), weight

    @cached_property
    def _weight(self) -> torch.Tensor:
        """Several times the layer's size, so it is only made if the layer runs."""
        taps = self._taps.permute(2, 3, 1, 0).flatten(0, 1)
        return (self._kernel_to_points @ taps.flatten(1)).view(-1, *taps.shape[1:])

    def add_to(self, total: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
        """Add the convolution of `input` to `total`. Both are (N, C, H, W) in any layout."""
        cells = input.permute(2, 3, 0, 1).contiguous()
        height, width, count, inputs = cells.shape
        points, _, outputs = self._weight.shape
        down, across = self.rows.products, self.columns.products
        tile_rows = len(self.rows.starts)
        take = self.workspace.take

        by_row = take(0, cells, down, width, count * inputs)
        torch.mm(self._spread_y, cells.view(height, -1), out=by_row.view(down, -1))
        spread = take(1, cells, down, across, count * inputs)
        torch.bmm(self._spread_x, by_row, out=spread)
        mixed = take(0, cells, down, across, count * outputs)
        for source, target in zip(
            spread.view(tile_rows, points, -1, inputs),
            mixed.view(tile_rows, points, -1, outputs),
            strict=True,
        ):
            torch.bmm(source, self._weight, out=target)
        by_column = take(1, cells, down, self.columns.outputs, count * outputs)
        torch.bmm(self._collect_x, mixed, out=by_column)
        result = total.permute(2, 3, 0, 1).contiguous()
        result.view(self.rows.outputs, -1).addmm_(self._collect_y, by_column.view(down, -1))
        return result.permute(2, 3, 0, 1)

    def blank(self, bias: torch.Tensor, count: int) -> torch.Tensor:
        """An output that holds only the bias, laid out as `add_to` wants it."""
        cells = bias.expand(self.rows.outputs, self.columns.outputs, count, -1)
        return cells.clone(memory_format=torch.contiguous_format).permute(2, 3, 0, 1)
