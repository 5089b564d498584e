"""Brings an image to the model's size and channels, once, before any attack."""

import numpy as np
from PIL import Image, ImageOps

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.core.framing import Framing


def frame(pixels: Pixels, framing: Framing) -> Pixels:
    """An image that is already the right size keeps its pixels, so a saved example stays one."""
    size = framing.size or pixels.shape[:2]
    channels = framing.channels or pixels.shape[2]
    needs_resizer = framing.resizer is not None and pixels.shape[:2] != framing.size
    if pixels.shape == (*size, channels) and not needs_resizer:
        return pixels
    image = as_pil(pixels).convert("L" if channels == 1 else "RGB")
    if framing.resizer is not None and needs_resizer:
        resized: Pixels = np.atleast_3d(framing.resizer(image))
        if framing.size not in (None, resized.shape[:2]):
            raise InputError(
                "the model's own preprocessing gives images of different sizes, {}x{} and {}x{}, "
                "and a run has one size: give it with --size".format(*size, *resized.shape[:2])
            )
        return resized
    if pixels.shape[:2] != size:
        image = _resize_and_crop(image, size[1], size[0], framing)
    return np.atleast_3d(np.array(image))


def _resize_and_crop(image: Image.Image, width: int, height: int, framing: Framing) -> Image.Image:
    resample = Image.Resampling[framing.interpolation.upper()]
    across, down = int(width / framing.crop_fraction), int(height / framing.crop_fraction)
    if framing.mode == "border":
        image = ImageOps.pad(image, (across, down), resample, color="grey")
    else:
        if framing.mode == "center" and image.width * down > image.height * across:
            across = image.width * down // image.height
        elif framing.mode == "center":
            down = image.height * across // image.width
        image = image.resize((across, down), resample)
    left, top = round((across - width) / 2), round((down - height) / 2)
    return image.crop((left, top, left + width, top + height))


def as_pil(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
