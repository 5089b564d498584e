"""Image files, alone, in a flat folder or in a folder for each class."""

import os
from collections.abc import Set
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError, one_line
from pixelaudit.data.dataset import Dataset, UnreadableError

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
# HEIC cannot be read, but such photographs must be listed as errors and not passed over.
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic"),
)
_SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")
_FAILURES = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def read_image(path: Path) -> Pixels:
    """The image as a viewer shows it: upright, on white, in 8 bits."""
    try:
        with Image.open(path, formats=_FORMATS) as opened:
            return _as_pixels(ImageOps.exif_transpose(opened))
    except _FAILURES as error:
        raise UnreadableError(f"not a readable image ({one_line(error)})") from error


def _upright_size(path: Path) -> tuple[int, int] | None:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return image.size if on_its_side else (image.height, image.width)
    except _FAILURES:
        return None


def _as_pixels(image: Image.Image) -> Pixels:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it in 8 or 16 bits")
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise ValueError("32-bit pixels have no fixed range; save it in 8 or 16 bits")
        return np.atleast_3d(np.array(np.rint(values / 257), np.uint8))
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))


def from_file(path: Path) -> Dataset:
    try:
        image = read_image(path)
    except UnreadableError as error:
        raise InputError(f"{path} is {error}") from error
    return Dataset(str(path), [printable(path.name)], lambda _: image, channels=3)


def from_folder(root: Path) -> Dataset:
    loose, folders = _entries(root)
    if folders and not loose and all(folder.name.lower() in _SPLITS for folder in folders):
        raise InputError(f"{root} holds splits and not classes: give one, such as {folders[-1]}")
    by_class = [images_under(folder, {root.resolve()}) for folder in folders]
    sorted_files = [file for files in by_class for file in files]
    if loose and sorted_files:
        raise InputError(
            f"{root} has images of its own ({loose[0].name}) and in folders "
            f"({sorted_files[0].relative_to(root)}): keep to one or the other"
        )
    files = loose or sorted_files
    if not files:
        raise InputError(f"{root} holds no images")
    return Dataset(
        source=str(root),
        names=[printable(file.relative_to(root).as_posix()) for file in files],
        read=lambda index: read_image(files[index]),
        channels=3,
        labels=None if loose else np.repeat(np.arange(len(folders)), list(map(len, by_class))),
        label_names=None if loose else [printable(folder.name) for folder in folders],
        labels_are_indices=False,
        measure=lambda index: _upright_size(files[index]),
    )


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's images and subfolders, sorted, without what operating systems leave there."""
    images, folders = [], []
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "__pycache__"):
                continue
            if entry.is_dir():
                folders += [] if _holds_results(folder / entry.name) else [folder / entry.name]
            elif entry.name.lower().endswith(_SUFFIXES):
                images.append(folder / entry.name)
    return images, folders


def _holds_results(folder: Path) -> bool:
    """Our own pictures, saved inside the data, must not turn into a class."""
    homes = folder.iterdir() if folder.name == "runs" else [folder]
    return any(
        (home / name).exists()
        for home in homes
        for name in ("run.sqlite", "map.npz", "pixels.json")
    )


def images_under(folder: Path, above: Set[Path] = frozenset()) -> list[Path]:
    real = folder.resolve()
    if real in above:  # a link back up
        return []
    images, folders = _entries(folder)
    return images + [file for sub in folders for file in images_under(sub, above | {real})]


def printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")
