"""Each filter in PyTorch, to the same grey level, for float images (N, H, W, C)."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from pixelaudit.core.errors import InputError
from pixelaudit.core.filter import Filter
from pixelaudit.defences import BitDepth, Gaussian, Jpeg, Median, Repair
from pixelaudit.defences.filters import Chain
from pixelaudit.deploy.jpeg import jpeg_round_trip

Step = Callable[[Tensor], Tensor]


def steps_of(defence: Filter | None) -> list[Step]:
    match defence:
        case None:
            return []
        case Chain(filters=filters):
            return [step for own in filters for step in steps_of(own)]
        case BitDepth():
            table = defence(np.arange(256, dtype=np.uint8).reshape(1, 1, -1, 1)).ravel()
            return [partial(_looked_up, torch.from_numpy(table).float())]
        case Median():
            return [partial(_median, defence.size)]
        case Gaussian():
            return [partial(_gaussian, defence.sigma, defence.reach)]
        case Repair():
            return [partial(_repair, defence.above)]
        case Jpeg():
            return [jpeg_round_trip(defence.quality)]
    raise InputError(f"the defence {defence} has no form in PyTorch, so it cannot be saved")


def _looked_up(table: Tensor, images: Tensor) -> Tensor:
    return table[images.long()]


def _median(size: int, images: Tensor) -> Tensor:
    windows = torch.stack(_windows(images, size, "symmetric"), -1)
    return windows.topk(size * size - size * size // 2).values[..., -1]


def _gaussian(sigma: float, reach: int, images: Tensor) -> Tensor:
    """As SciPy does it: each axis in float64, and stored as float32."""
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    weights = torch.from_numpy(kernel / kernel.sum())
    for axis in (1, 2):
        shifted = _shifted(images.double(), axis, len(kernel), "symmetric")
        images = (torch.stack(shifted, -1) * weights).sum(-1).float()
    return images.round()


def _repair(above: int, images: Tensor) -> Tensor:
    ring = _windows(images, 3, "reflect")
    del ring[4]
    nearest = images.maximum(reduce(torch.minimum, ring)).minimum(reduce(torch.maximum, ring))
    return nearest.where((images - nearest).square().sum(3, keepdim=True) > above**2, images)


def _windows(images: Tensor, size: int, mode: Literal["symmetric", "reflect"]) -> list[Tensor]:
    """A copy of the images for each place in a square around each pixel."""
    rows = _shifted(images, 1, size, mode)
    return [window for row in rows for window in _shifted(row, 2, size, mode)]


def _shifted(
    images: Tensor, axis: int, size: int, mode: Literal["symmetric", "reflect"]
) -> list[Tensor]:
    length = int(images.shape[axis])
    places = np.pad(np.arange(length), size // 2, mode)
    return [images.index_select(axis, torch.tensor(places[i : i + length])) for i in range(size)]
