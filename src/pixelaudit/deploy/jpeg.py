"""Saving as a JPEG and reading it back, in libjpeg's integer arithmetic, which float64 holds."""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from PIL import Image, JpegImagePlugin
from torch import Tensor

from pixelaudit.core.upload import Upload

# The left half of the 8-point DCT, in 13 bits. The right half mirrors it, negated in odd rows.
_HALF = np.array([
    [8192, 8192, 8192, 8192], [11363, 9633, 6437, 2260],
    [10703, 4433, -4433, -10703], [9633, -2259, -11362, -6436],
    [8192, -8192, -8192, 8192], [6437, -11362, 2261, 9633],
    [4433, -10704, 10704, -4433], [2260, -6436, 9633, -11363],
])  # fmt: skip
_DCT = np.hstack([_HALF, _HALF[:, ::-1] * (-1.0) ** np.arange(8)[:, None]])
_TO_YCC = np.array([[19595, 38470, 7471], [-11059, -21709, 32768], [32768, -27439, -5329]], float)
_TO_RGB = np.array([[65536, 0, 91881], [65536, -22554, -46802], [65536, 116130, 0]], float)


def jpeg_round_trip(quality: int) -> Callable[[Tensor], Tensor]:
    file = Upload("jpeg", quality).encode(np.zeros((1, 1, 3), np.uint8))
    with Image.open(io.BytesIO(file)) as image:
        assert isinstance(image, JpegImagePlugin.JpegImageFile)
        tables = [image.quantization[0], image.quantization[1]]
    return partial(_round_trip, *torch.tensor(tables, dtype=torch.float64).view(2, 8, 8))


def _round_trip(luma_steps: Tensor, chroma_steps: Tensor, images: Tensor) -> Tensor:
    height, width, channels = map(int, images.shape[1:])
    if channels == 1:
        return (_quantised(images[..., 0].double() - 128, luma_steps) + 128)[..., None].float()
    scaled = images.double() @ torch.tensor(_TO_YCC.T)
    planes = [_quantised(_descaled(scaled[..., 0], 16) - 128, luma_steps) + 128]
    for channel in (1, 2):
        chroma = _quantised(_halved(_descaled(scaled[..., channel] - 1, 16)), chroma_steps)
        planes.append(_doubled(chroma[:, :, : (width + 1) // 2])[:, :height, :width])
    return _descaled(torch.stack(planes, 3) @ torch.tensor(_TO_RGB.T), 16).float().clamp(0, 255)


def _quantised(planes: Tensor, steps: Tensor) -> Tensor:
    """Planes (N, H, W) about zero, through the DCT of each 8x8 block and back."""
    padded, dct = _padded(planes, 8, 8), torch.tensor(_DCT)
    height, width = map(int, padded.shape[1:])
    blocks = padded.reshape(-1, height // 8, 8, width // 8, 8).transpose(2, 3)
    spectrum = _descaled(dct @ _descaled(blocks @ dct.T, 11), 15)
    spectrum = spectrum.sign() * ((spectrum.abs() + 4 * steps) / (8 * steps)).floor() * steps
    blocks = _descaled(_descaled(dct.T @ spectrum, 11) @ dct, 18).float().clamp(-128, 127).double()
    whole = blocks.transpose(2, 3).reshape(-1, height, width)
    return whole[:, : planes.shape[1], : planes.shape[2]]


def _halved(planes: Tensor) -> Tensor:
    padded = _padded(planes, 2, 16)
    rows = padded[:, ::2] + padded[:, 1::2]
    bias = torch.tensor(1.0 + np.arange(int(rows.shape[2]) // 2) % 2)
    return ((rows[:, :, ::2] + rows[:, :, 1::2] + bias) / 4).floor()


def _doubled(planes: Tensor) -> Tensor:
    """By a triangle filter, unless the planes are very narrow."""
    is_smooth = int(planes.shape[2]) > 2
    for axis in (1, 2):
        places = np.arange(2 * int(planes.shape[axis]))
        near = places // 2
        far = (near + 2 * (places % 2) - 1).clip(0, near[-1]) if is_smooth else near
        nearer, further = (planes.index_select(axis, torch.tensor(at)) for at in (near, far))
        planes = 3 * nearer + further
    return _descaled(planes - torch.tensor(places % 2.0), 4)


def _padded(planes: Tensor, *multiples: int) -> Tensor:
    """With the last row and column repeated."""
    for axis, multiple in enumerate(multiples, 1):
        length = int(planes.shape[axis])
        places = np.arange(length + -length % multiple).clip(max=length - 1)
        planes = planes.index_select(axis, torch.tensor(places))
    return planes


def _descaled(values: Tensor, bits: int) -> Tensor:
    return ((values + (1 << bits - 1)) / (1 << bits)).floor()
