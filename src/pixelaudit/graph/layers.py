"""Convolution and pooling as objects, so that their geometry can be read and changed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn import functional

from pixelaudit.graph import winograd
from pixelaudit.graph.winograd import WinogradConv

# The direct kernel runs nearer its peak, so on paper another way must win clearly.
MUST_COST = 0.7


class Footprint(NamedTuple):
    """How a layer slides along one axis."""

    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def outputs(self, length: int) -> int:
        return (length + 2 * self.padding - self.extent) // self.stride + 1


Footprints = tuple[Footprint, ...]  # rows, then columns


def channels_last(maps: torch.Tensor) -> torch.Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


@dataclass(frozen=True, eq=False)
class Conv:
    weight: torch.Tensor
    bias: torch.Tensor
    footprints: Footprints
    groups: int

    @property
    def is_pointwise(self) -> bool:
        return all(step[:3] == (1, 1, 0) for step in self.footprints)

    @property
    def has_unit_stride(self) -> bool:
        return all(step.stride == 1 for step in self.footprints)

    @property
    def is_matrix_product(self) -> bool:
        """Whether plain products of any size run it as fast as its own kernel does."""
        return self.weight.is_cpu and self.weight.element_size() >= 4 and self.groups == 1

    def padded(self, *padding: int) -> "Conv":
        pairs = zip(self.footprints, padding, strict=True)
        return replace(self, footprints=tuple(step._replace(padding=p) for step, p in pairs))

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return self.apply(input, self.bias)

    def add_to(self, total: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
        return total.add_(self.apply(input, None))

    def apply(self, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if self.is_pointwise and (cells := input.permute(2, 3, 0, 1)).is_contiguous():
            # Positions do not mix, so a position-major batch can pass as it lies.
            return self._convolve(cells.permute(0, 3, 1, 2), bias).permute(3, 1, 0, 2)
        return self._convolve(channels_last(input), bias)

    def _convolve(self, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        _, stride, padding, dilation = zip(*self.footprints, strict=True)
        # With AVX-512, PyTorch gives garbage for one channel, a stride and a single output column.
        is_one_column = input.shape[1] == 1 and self.footprints[1].outputs(input.shape[3]) == 1
        stride = (stride[0], 1) if is_one_column else stride
        maps = functional.conv2d(input, self.weight, bias, stride, padding, dilation, self.groups)
        return channels_last(maps[..., :1]) if is_one_column else maps

    def cost(self, height: int, width: int) -> float:
        """Time for one input of this size, in multiply-adds."""
        rows, columns = self.footprints
        # The kernel skips rows that are only padding, but not such columns.
        cells = min(rows.outputs(height), height) * columns.outputs(width)
        return cells * self.weight.numel()


class ImpulseConv:
    """A `Conv` of a single cell: the sum of each channel's impulse response, scaled."""

    def __init__(self, conv: Conv) -> None:
        impulses = torch.eye(conv.weight.shape[1] * conv.groups).to(conv.weight)[:, :, None, None]
        self._responses = conv.apply(impulses, None).permute(0, 2, 3, 1).flatten(1)

    def add_to(self, total: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
        """`total` has channels last in memory."""
        total.permute(0, 2, 3, 1).view(len(total), -1).addmm_(input.flatten(1), self._responses)
        return total


def fastest_conv(
    conv: Conv,
    size: tuple[int, ...],
    batch: int,
    workspace: winograd.Workspace,
    must_cost: float | None = None,
) -> tuple[Conv | WinogradConv, float]:
    """The cheaper way to run `conv` on maps of this size, and its cost.

    The choice is by formula and not by timing, so that a run repeats exactly.
    """
    direct = conv.cost(*size)
    weight = conv.weight
    if not (conv.is_matrix_product and conv.has_unit_stride):
        return conv, direct
    down, across = (
        winograd.tilings(length, step.kernel, step.dilation, step.padding)
        for length, step in zip(size, conv.footprints, strict=True)
    )
    costs = {
        (rows, columns): winograd.cost(rows, columns, weight.shape[1], weight.shape[0], batch)
        for rows in down
        for columns in across
    }
    best = min(costs, key=costs.__getitem__, default=None)
    if best is None or costs[best] > (must_cost or MUST_COST) * direct:
        return conv, direct
    return WinogradConv(weight, conv.bias, *best, workspace), costs[best]


@dataclass(frozen=True, eq=False)
class Pool:
    """Max or average pooling. `whole` is the model's own call, for a whole map."""

    is_max: bool
    footprints: Footprints
    whole: Callable[[torch.Tensor], torch.Tensor]

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return self.whole(channels_last(input))

    def maxima(self, input: torch.Tensor) -> torch.Tensor:
        """Max pooling without padding, an axis at a time, in any layout."""
        for axis, step in enumerate(self.footprints, start=2):
            taps = input.unfold(axis, step.extent, step.stride)[..., :: step.dilation].unbind(-1)
            input = torch.maximum(taps[0], taps[1]) if len(taps) > 1 else taps[0].clone()
            for tap in taps[2:]:
                torch.maximum(input, tap, out=input)
        return input


def affine(input: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    """A batch norm that no convolution could absorb."""
    return torch.mul(input, scale).add_(shift)


def global_mean(input: torch.Tensor) -> torch.Tensor:
    return input.mean((2, 3), keepdim=True)


def cast(input: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return input.to(dtype) if input.is_floating_point() else input
