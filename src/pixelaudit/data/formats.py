"""Chooses an image file's reader by its first bytes: pydicom, libheif or Pillow."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError, UnreadableError, one_line
from pixelaudit.data import files
from pixelaudit.data.depth import Depth, Samples
from pixelaudit.data.dicom import dicom_samples, dicom_size
from pixelaudit.data.heif import heif_samples, heif_size

Found = TypeVar("Found")


class _Format(NamedTuple):
    start: re.Pattern[bytes]
    samples: Callable[[Path], Samples]
    size: Callable[[Path], tuple[int, int]]


_DICOM = _Format(re.compile(rb"(?s).{128}DICM"), dicom_samples, dicom_size)
_HEIF = _Format(
    re.compile(rb"(?s).{4}ftyp(he[iv][cxms]|mif1|msf1)(?!.{0,40}avi[fs])"), heif_samples, heif_size
)


def read_image(path: Path, depth: Depth) -> Pixels:
    if (own := _format_of(path)) is None:
        return files.read_image(path, depth)
    return depth.pixels(_read(own.samples, path), str(path))


def deep_samples(path: Path) -> Samples | None:
    """None for an unreadable file, and for an 8-bit one."""
    if (own := _format_of(path)) is None:
        return files.deep_samples(path)
    with suppress(UnreadableError):
        if own is _DICOM and (samples := _read(own.samples, path)).is_deep:
            return samples
    return None


def upright_size(path: Path) -> tuple[int, int] | None:
    if (own := _format_of(path)) is None:
        return files.upright_size(path)
    with suppress(UnreadableError):
        return _read(own.size, path)
    return None


def is_unmarked_dicom(path: Path) -> bool:
    """Scanners name their files by a number or a UID, without a suffix."""
    is_unmarked = path.suffix[1:].isdecimal() or not path.suffix
    return is_unmarked and path.name != "DICOMDIR" and _format_of(path) is _DICOM


def _format_of(path: Path) -> _Format | None:
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(132)
    except OSError:  # Pillow's reader reports it
        return None
    return next((own for own in (_DICOM, _HEIF) if own.start.match(start)), None)


def _read(reader: Callable[[Path], Found], path: Path) -> Found:
    try:
        return reader(path)
    except UnreadableError:
        raise
    except InputError as error:
        raise UnreadableError(f"not readable, as {error}") from error
    except Exception as error:  # the parsers raise every kind on damaged files
        raise UnreadableError(f"not a readable image ({one_line(error)})") from error
