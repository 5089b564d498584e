"""A PIL image's stored values, upright, including the bits that Pillow would drop."""

import re
import sys
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from pixelaudit.data.depth import Samples

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_JPEG2000_START, _JPEG2000_DEPTH_AT, _JPEG2000_HEADERS = b"\xff\x4f\xff\x51", 42, 2**20


def is_deep(image: Image.Image) -> bool:
    """Whether its values are other than 8-bit ones, from the header alone."""
    return (
        image.mode.startswith(("I", "F"))
        or _is_deep_colour(image)
        or _ppm_white(image) > 255
        or _is_signed_tiff(image)
    )


def samples_of(image: Image.Image) -> Samples:
    if _ppm_white(image) > 255:
        return _deep_ppm(image)
    if _is_deep_colour(image):
        return _deep_colour(image)
    if image.format == "JPEG2000" and _is_undecoded(image):
        return _jpeg2000(image)
    return _deep_grey(image) if is_deep(image) else _eight_bits(image)


def orientation(image: Image.Image) -> Any:
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    if not isinstance(value, Real):
        raise ValueError(f"its EXIF orientation is {value!r}, not a number")
    return value


def _upright(image: Image.Image) -> Image.Image:
    # `ImageOps.exif_transpose` also writes the other tags back, and fails on a wrongly typed one.
    image.load()  # which turns a TIFF, and removes its tag
    turn = _TURNS.get(orientation(image))
    return image if turn is None else image.transpose(turn)


def _eight_bits(image: Image.Image) -> Samples:
    image = _upright(image)
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Samples(np.atleast_3d(np.array(image.convert("L" if grey else "RGB"))))


def _deep_grey(image: Image.Image) -> Samples:
    values = np.atleast_3d(np.asarray(_upright(image)))
    if image.mode.startswith("I;16"):
        values = values.astype(np.uint16)
    elif _is_signed_tiff(image) and image.mode == "L":
        values = values.view(np.int8)
    elif image.format == "TIFF" and image.mode == "I" and not _is_signed_tiff(image):
        values = values.view(np.uint32)
    elif _tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE) == 16:
        values = values.astype(np.int16)
    return Samples(
        values,
        white=4095 if _tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE) == 12 else None,
        is_white_zero=_tiff_tag(image, TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0,
        opacity=_keyed_opacity(image, values),
    )


def _is_deep_colour(image: Any) -> bool:
    if image.mode not in ("RGB", "RGBA") or not _is_undecoded(image):
        return False
    if image.format == "PNG":
        return ";16" in image.tile[0].args
    return bool(_tiff_tag(image, TiffImagePlugin.BITSPERSAMPLE) == 16)


def _deep_colour(image: Any) -> Samples:
    """Pillow keeps each value's high byte. Told the other byte order, it keeps the low one."""
    if _tiff_tag(image, TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
        raise ValueError("16-bit colour in separate planes; save it with interleaved channels")
    layout = image.tile[0].args if image.format == "PNG" else image.tile[0].args[0]
    if layout == "LA;16B":  # four bytes for each pixel
        values = _decoded_as(image, "RGBA").view(">u2").astype(np.uint16)
    else:
        swapped = layout[:-1].upper() + _OTHER_BYTE_ORDER[layout[-1]]
        values = _decoded_as(image, layout).astype(np.uint16) << 8 | _decoded_as(image, swapped)
    if image.mode == "RGBA":
        return Samples(values[..., :-1], opacity=values[..., -1:] / 65535)
    return Samples(values, opacity=_keyed_opacity(image, values))


def _decoded_as(image: Any, layout: str) -> NDArray[Any]:
    copy: Any = Image.open(image.fp, formats=[image.format])
    copy.seek(image.tell())
    copy.tile = [
        tile._replace(args=layout if image.format == "PNG" else (layout, *tile.args[1:]))
        for tile in copy.tile
    ]
    return np.array(_upright(copy))


def _keyed_opacity(image: Image.Image, values: NDArray[Any]) -> NDArray[Any] | None:
    """A PNG may name one value as transparent."""
    key = image.info.get("transparency")
    return None if key is None else np.any(values != key, axis=2, keepdims=True).astype(float)


def _ppm_white(image: Any) -> int:
    if image.format != "PPM" or image.mode not in ("I", "RGB") or not _is_undecoded(image):
        return 255
    if image.tile[0].codec_name == "raw":
        return 65535 if image.mode == "I" else 255
    return int(image.tile[0].args[-1])


def _deep_ppm(image: Any) -> Samples:
    """Pillow would stretch grey values, and cut colour ones to 8 bits."""
    image.fp.seek(image.tile[0].offset)
    body, white = image.fp.read(), _ppm_white(image)
    if image.tile[0].codec_name == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", body).split(), np.uint16)
    else:
        count = image.height * image.width * len(image.getbands())
        values = np.frombuffer(body, ">u2", count).astype(np.uint16)
    shape = image.height, image.width, len(image.getbands())
    return Samples(values.reshape(shape), white if white < 65535 else None)


def _jpeg2000(image: Any) -> Samples:
    """Pillow shifts values up to fill 16 bits, and makes signed ones positive."""
    image.fp.seek(0)
    headers = image.fp.read(_JPEG2000_HEADERS)
    is_signed, last_bit = divmod(headers[headers.index(_JPEG2000_START) + _JPEG2000_DEPTH_AT], 128)
    bits = last_bit + 1
    copy = Image.open(image.fp, formats=["JPEG2000"])  # a decoded image has lost its header
    if bits <= 8:
        return _eight_bits(copy)
    if image.mode != "I;16" or bits > 16:
        raise ValueError(f"{bits}-bit JPEG 2000 in mode {image.mode}; save it as PNG or TIFF")
    values = _deep_grey(copy).values >> (16 - bits)
    if is_signed:
        return Samples((values.astype(np.int32) - 2**last_bit).astype(np.int16))
    return Samples(values, 2**bits - 1 if bits < 16 else None)


def _is_undecoded(image: Image.Image) -> bool:
    return bool(getattr(image, "tile", None))


def _is_signed_tiff(image: Image.Image) -> bool:
    return bool(_tiff_tag(image, TiffImagePlugin.SAMPLEFORMAT) == 2)


def _tiff_tag(image: Image.Image, tag: int) -> Any:
    value = getattr(image, "tag_v2", {}).get(tag)
    return value[0] if isinstance(value, tuple) else value
