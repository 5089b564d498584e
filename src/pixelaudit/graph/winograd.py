"""Stride-1 convolution of small maps with fewer multiplications.

Convolving m values with k weights is a product of polynomials, so m + k - 1 multiplications
are enough where the direct way takes m * k. In two dimensions that saves a factor of three to
six. Evaluating and interpolating are small matrix products over all channels and images at
once, which is why maps are laid out (row, column, image, channel) here.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pixelaudit.core.arrays import Floats

# With the point at infinity these make eight. More would cost float32 too many digits.
_POINTS = (0, 1, -1, 2, -0.5, -2, 0.5)
MAX_POINTS = len(_POINTS) + 1
# Writing one number and reading it back takes about as long as this many multiply-adds.
MEMORY_COST = 32
# The same between the steps of one convolution, which stream through the processor's cache.
_STEP_COST = 16
# The same for fetching one weight from main memory, which the images of a batch share.
_WEIGHT_COST = 20
# The same for starting one small matrix product.
_CALL_COST = 100_000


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
    spreading = rows.products * columns.length * (rows.tile + _STEP_COST)
    spreading += products * (columns.tile + _STEP_COST)
    collecting = products * (columns.points + _STEP_COST)
    collecting += (rows.products + rows.outputs) * columns.outputs * (rows.points + _STEP_COST)
    fetching = rows.points * columns.points * _WEIGHT_COST / batch
    calls = 2 * rows.products * len(columns.starts) * _CALL_COST / batch
    mixing = (products + fetching) * inputs * outputs
    return mixing + spreading * inputs + collecting * outputs + calls


class Workspace:
    """Two buffers that all layers share: fresh large tensors are paid for in page faults."""

    def __init__(self) -> None:
        self._buffers = [torch.empty(0), torch.empty(0)]

    def take(self, which: int, like: Tensor, *shape: int) -> Tensor:
        size = math.prod(shape)
        if self._buffers[which].numel() < size:
            with torch.inference_mode(False):  # or only that mode could write to it
                self._buffers[which] = like.new_empty(size)
        return self._buffers[which][:size].view(shape)


class _Transform:
    """A linear map from maps to (points, tiles and images, channels), and its transpose."""

    def __init__(self, rows: Floats, columns: Floats, like: Tensor, workspace: Workspace) -> None:
        """For each axis, a matrix (tiles, points, length)."""
        self._take = workspace.take
        self._rows, self._columns = like.new_tensor(rows), like.new_tensor(columns)
        self._row_bands, self._column_bands = list(map(_band, rows)), list(map(_band, columns))
        self.size = rows.shape[2], columns.shape[2]

    def to_points(self, maps: Tensor) -> Tensor:
        """The result lies in the workspace's second buffer."""
        tiles_y, points_y, height = self._rows.shape
        tiles_x, points_x, width = self._columns.shape
        cells = maps.permute(2, 3, 0, 1).contiguous().view(height, -1)
        lines, depth = points_y * tiles_y, cells.shape[1] // width
        by_row = self._take(0, maps, points_y, tiles_y, width * depth)
        for tile, band in enumerate(self._row_bands):
            torch.mm(self._rows[tile, :, band], cells[band], out=by_row[:, tile])
        by_row = by_row.view(lines, width, depth)
        points = self._take(1, maps, points_x, lines, tiles_x, depth)
        for tile, band in enumerate(self._column_bands):
            matrix = self._columns[tile, :, band].expand(lines, -1, -1)
            torch.bmm(matrix, by_row[:, band], out=points[:, :, tile].transpose(0, 1))
        return points.view(points_x * points_y, -1, maps.shape[1])

    def add_from_points(self, total: Tensor, points: Tensor) -> Tensor:
        """This overwrites the workspace's second buffer."""
        tiles_y, points_y, height = self._rows.shape
        tiles_x, points_x, width = self._columns.shape
        lines = points_y * tiles_y
        tiles = points.view(points_x, lines, tiles_x, -1).permute(2, 1, 0, 3)
        by_row = self._take(1, points, lines, width, tiles.shape[3])
        # The first tile is taken at full width, which clears the buffer for the others.
        torch.bmm(self._columns[0].T.expand(lines, -1, -1), tiles[0], out=by_row)
        for tile, band in enumerate(self._column_bands[1:], start=1):
            matrix = self._columns[tile, :, band].T.expand(lines, -1, -1)
            by_row[:, band].baddbmm_(matrix, tiles[tile])
        by_row = by_row.view(points_y, tiles_y, -1)
        cells = total.permute(2, 3, 0, 1).contiguous()
        for tile, band in enumerate(self._row_bands):
            cells.view(height, -1)[band].addmm_(self._rows[tile, :, band].T, by_row[:, tile])
        return cells.permute(2, 3, 0, 1)


def _band(matrix: Floats) -> slice:
    """The cells that one tile touches."""
    is_used = np.asarray(matrix.any(axis=0))
    return slice(int(is_used.argmax()), len(is_used) - int(is_used[::-1].argmax()))


class WinogradConv:
    """A convolution for one input size. Maps are (N, C, H, W) in any layout."""

    def __init__(
        self, weight: Tensor, bias: Tensor, rows: Tiling, columns: Tiling, workspace: Workspace
    ) -> None:
        self._taps, self._bias, self._workspace = weight, bias, workspace
        spread_y, kernel_y, collect_y = rows.matrices()
        spread_x, kernel_x, collect_x = columns.matrices()
        self.inputs = _Transform(spread_y, spread_x, weight, workspace)
        self.outputs = _Transform(collect_y, collect_x, weight, workspace)
        self._taps_to_points = weight.new_tensor(np.kron(kernel_x, kernel_y))

    @cached_property
    @torch.inference_mode(False)  # autograd refuses tensors made in that mode
    def _weights(self) -> Tensor:
        """Several times the layer's size, so they are only made if the layer runs."""
        taps = self._taps.permute(3, 2, 1, 0).flatten(0, 1)
        return (self._taps_to_points @ taps.flatten(1)).view(-1, *taps.shape[1:])

    def __call__(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.add_to(self.blank(len(input)), input)
        output: Tensor = _Differentiable.apply(self, input, self._weights)
        return output

    def add_to(self, total: Tensor, input: Tensor) -> Tensor:
        products = self.multiply(self.inputs.to_points(input), self._weights)
        return self.outputs.add_from_points(total, products)

    def blank(self, count: int) -> Tensor:
        """An output that holds only the bias, laid out as `add_to` wants it."""
        cells = self._bias.expand(*self.outputs.size, count, -1)
        return cells.clone(memory_format=torch.contiguous_format).permute(2, 3, 0, 1)

    def multiply(self, points: Tensor, weights: Tensor) -> Tensor:
        products = self._workspace.take(0, points, *points.shape[:2], weights.shape[2])
        return torch.bmm(points, weights, out=products)


class _Differentiable(torch.autograd.Function):
    """The gradient takes the same three steps backwards. The bias counts as a constant."""

    @staticmethod
    def forward(context: Any, conv: WinogradConv, input: Tensor, weights: Tensor) -> Tensor:
        points = conv.inputs.to_points(input)
        context.conv = conv
        context.save_for_backward(weights, points.clone() if weights.requires_grad else None)
        output = conv.outputs.add_from_points(
            conv.blank(len(input)), conv.multiply(points, weights)
        )
        return output.clone(memory_format=torch.channels_last)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor, Tensor | None]:
        conv, [gradient], (weights, inputs) = context.conv, gradients, context.saved_tensors
        points = conv.outputs.to_points(gradient)
        for_weights = None if inputs is None else inputs.mT @ points
        zeros = gradient.new_zeros(*conv.inputs.size, len(gradient), weights.shape[1])
        for_input = conv.inputs.add_from_points(
            zeros.permute(2, 3, 0, 1), conv.multiply(points, weights.mT)
        )
        return None, for_input.contiguous(memory_format=torch.channels_last), for_weights
