"""Brings an image to the model's size and channels."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.core.framing import Framing


class Crop(NamedTuple):
    """An image is resized to `height` and `width`, and the model's input starts at this corner.

    The corner lies outside an image that is padded.
    """

    height: int
    width: int
    top: int
    left: int


def frame(pixels: Pixels, framing: Framing) -> Pixels:
    size = framing.size or pixels.shape[:2]
    channels = framing.channels or pixels.shape[2]
    fits = pixels.shape[:2] == size and (framing.size is not None or framing.resizer is None)
    keeps_pixels = fits and not framing.always_resizes
    if keeps_pixels and pixels.shape[2] == channels:
        return pixels
    image = as_pil(pixels)
    if pixels.shape[2] != channels:
        image = image.convert("L" if channels == 1 else "RGB")
    if keeps_pixels:
        return np.atleast_3d(np.array(image))
    if framing.resizer is not None:
        resized: Pixels = np.atleast_3d(framing.resizer(image))
        if framing.size not in (None, resized.shape[:2]):
            raise InputError(
                "the model's own preprocessing gives images of different sizes, {}x{} and {}x{}, "
                "and a run has one size: give it with --size".format(*size, *resized.shape[:2])
            )
        return resized
    height, width, top, left = crop_of(image.height, image.width, framing)
    framed = Image.new(image.mode, (size[1], size[0]), "grey")
    resample = Image.Resampling[framing.interpolation.upper()]
    framed.paste(image.resize((width, height), resample), (-left, -top))
    return np.atleast_3d(np.array(framed))


def crop_of(height: int, width: int, framing: Framing) -> Crop:
    """It rounds as torchvision's `Resize` and `CenterCrop` do."""
    size, mode = framing.size or (height, width), framing.mode
    down, across = (int(side / framing.crop_fraction) for side in size)
    if isinstance(framing.resize, int):
        mode, down, across = "center", framing.resize, framing.resize
    elif framing.resize is not None:
        mode, (down, across) = "squash", framing.resize
    is_wider = width * down > height * across
    if mode == "center" and is_wider:
        across = width * down // height
    elif mode == "center":
        down = height * across // width
    top, left = round((down - size[0]) / 2), round((across - size[1]) / 2)
    if mode != "border":
        return Crop(down, across, top, left)
    rows = max(round(height / width * across), 1) if is_wider else down
    columns = across if is_wider else max(round(width / height * down), 1)
    return Crop(rows, columns, top - round((down - rows) / 2), left - round((across - columns) / 2))


def as_pil(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
