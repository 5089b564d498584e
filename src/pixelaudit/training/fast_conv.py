"""Winograd convolution that autograd can follow, for training on a CPU without bfloat16."""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from pixelaudit.cone.winograd import Tiling, cost, tilings

# Transforms and copies eat smaller savings.
_WORTHWHILE = 0.7


def forward(network: nn.Sequential, maps: Tensor) -> Tensor:
    """The network's own result, up to rounding."""
    for layer in network:
        maps = _convolve(layer, maps) if isinstance(layer, nn.Conv2d) else layer(maps)
    return maps


def _convolve(conv: nn.Conv2d, maps: Tensor) -> Tensor:
    count, inputs, height, width = maps.shape
    kernel, outputs = conv.kernel_size[0], conv.out_channels
    is_plain = conv.stride == (1, 1) and conv.bias is None and height == width
    if not is_plain or (found := _matrices(height, kernel, inputs, outputs, count)) is None:
        return conv(maps)  # type: ignore[no-any-return]
    tiling, spread, to_points, collect = found
    tiles, points, products = len(tiling.starts), tiling.points, tiling.products
    weight = to_points @ conv.weight.permute(2, 3, 1, 0).reshape(kernel**2, -1)

    cells = maps.permute(2, 3, 0, 1).reshape(height, -1)
    cells = torch.bmm(spread.expand(products, -1, -1), (spread @ cells).view(products, width, -1))
    cells = cells.view(points, tiles, points, -1).transpose(1, 2).reshape(points**2, -1, inputs)
    cells = torch.bmm(cells, weight.view(-1, inputs, outputs))
    cells = cells.view(points, points, tiles, -1).transpose(1, 2).reshape(products, products, -1)
    cells = collect @ torch.bmm(collect.expand(products, -1, -1), cells).view(products, -1)
    maps = cells.view(height, width, count, outputs).permute(2, 3, 0, 1)
    return maps.contiguous(memory_format=torch.channels_last)


@cache
def _matrices(
    length: int, kernel: int, inputs: int, outputs: int, batch: int
) -> tuple[Tiling, Tensor, Tensor, Tensor] | None:
    """For the cheapest tiling, by point and then tile; None if the direct way is as good."""

    def time(tiling: Tiling) -> float:
        return cost(tiling, tiling, inputs, outputs, batch)

    tiling = min(tilings(length, kernel, 1, kernel // 2), key=time)
    if time(tiling) > _WORTHWHILE * (length * kernel) ** 2 * inputs * outputs:
        return None
    spread, to_points, collect = tiling.matrices()
    spread, collect = (m.swapaxes(0, 1).reshape(-1, length) for m in (spread, collect))
    first, second, third = (
        torch.tensor(m.copy(), dtype=torch.float32)
        for m in (spread, np.kron(to_points, to_points), collect.T)
    )
    return tiling, first, second, third
