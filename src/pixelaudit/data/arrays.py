"""Images held in arrays and `.npz` archives."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Pixels, to_bytes
from pixelaudit.core.errors import InputError, as_input_error, one_line
from pixelaudit.core.files import require_modest_archive
from pixelaudit.data.dataset import Dataset, Numbers
from pixelaudit.data.depth import OPTIONS, Depth, Samples, spread
from pixelaudit.data.labels import with_labels
from pixelaudit.data.wording import some

# The usual names of images and their labels. A test split goes before a training one.
_KEYS = {
    "images": "labels",
    "x_test": "y_test",
    "test_images": "test_labels",
    "x": "y",
    "data": "labels",
    "arr_0": "arr_1",
}
_DUST = 1e-4
# Bicubic and Lanczos resizing overshoot 0..255 at an edge. Subtracting a mean goes much further.
_OVERSHOOT = 64


def from_arrays(
    images: Any, depth: Depth, source: str = "the array", label_count: int | None = None
) -> Dataset:
    array = as_batch(images, source, label_count)
    if depth.range is not None:
        return in_stated_range(array, depth, source)
    scale = scale_to_bytes(array, source)

    def read(index: int) -> Pixels:
        image = array[index]
        return np.array(image if image.dtype == np.uint8 else to_bytes(image * scale), order="C")

    dataset = Dataset(source, Numbers(len(array)), read, array.shape[-1])
    is_rounded = array.dtype.kind == "f" and scale == 1
    return dataset.noting("The floats were read as 0..255, and rounded.") if is_rounded else dataset


def in_stated_range(array: NDArray[Any], depth: Depth, source: str) -> Dataset:
    def deep_samples(index: int) -> Samples | None:
        return None if array.dtype == np.uint8 else Samples(array[index])

    def read(index: int) -> Pixels:
        samples = Samples(np.array(array[index], order="C"))
        return depth.pixels(samples, f"image {index} of {source}")

    _, notes = depth.settled(source, len(array), deep_samples)
    return Dataset(source, Numbers(len(array)), read, array.shape[-1], notes=notes)


def plain_numbers(values: Any) -> Any:
    """Tensors may be on a GPU, hold a gradient, or have a type that NumPy lacks."""
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        return [plain_numbers(item) for item in values]
    if not hasattr(values, "detach"):
        return values
    return (values.float() if "bfloat" in str(values.dtype) else values).numpy(force=True)


def as_batch(images: Any, source: str, label_count: int | None = None) -> NDArray[Any]:
    """Numbers as (N, H, W, C), without a copy where they are an array already."""
    with as_input_error(
        f"{source} is not one array of images", ValueError, TypeError, RuntimeError
    ):
        array = np.asarray(plain_numbers(images))
    if array.size == 0:
        raise InputError(f"{source} holds no images")
    if array.dtype.kind not in "biuf":
        raise InputError(f"{source} holds {array.dtype} values, not pixels")
    if array.ndim == 3:
        return _one_image_or_grey_ones(images, array, source, label_count)
    if array.ndim == 4 and array.shape[-1] in (1, 3):
        return array
    if array.ndim == 4 and array.shape[1] in (1, 3):
        return array.transpose(0, 2, 3, 1)
    raise InputError(
        f"{source} has shape {array.shape}; images are (N, H, W, C) with 1 or 3 channels"
    )


def _one_image_or_grey_ones(
    images: Any, array: NDArray[Any], source: str, label_count: int | None
) -> NDArray[Any]:
    if isinstance(images, list | tuple) and hasattr(images[0], "shape"):
        return array[..., None]
    if hasattr(images, "detach") and len(array) == 3 != array.shape[2]:
        return array.transpose(1, 2, 0)[None]  # as PyTorch lays out one image
    if array.shape[2] in (1, 3):
        return array[None]
    if label_count != len(array) and len(array) == 3:
        raise InputError(
            f"{source} has shape {array.shape}, which could be one colour image or three grey "
            "ones: give it four dimensions, as array[None] or array[..., None]"
        )
    if label_count != len(array) and array.shape[2] in (2, 4):
        raise InputError(
            f"{source} has shape {array.shape}, which could be one image with an alpha channel or "
            f"{len(array)} grey ones: give it as (N, H, W, C), with 1 or 3 channels"
        )
    return array[..., None]


def scale_to_bytes(array: NDArray[Any], source: str) -> float:
    if array.dtype == np.uint8:
        return 1.0
    low, high = float(array.min()), float(array.max())
    if array.dtype.kind in "bf" and low >= -_DUST and high <= 1 + _DUST:
        return 255.0
    in_range = low >= -_DUST and high <= 255 + _DUST
    if in_range and all(
        np.abs(part - np.rint(part)).max() <= _DUST for part in np.atleast_1d(array)
    ):
        return 1.0
    if high >= 128 and could_be_resized(array):
        return 1.0
    if array.dtype.kind in "iu":
        raise InputError(f"{source} runs from {low:g} to {high:g}, beyond 0..255: {OPTIONS}")
    raise InputError(
        f"{source} runs from {low:.4g} to {high:.4g}, which is plainly neither 0..1 nor "
        "0..255: give the pixels before normalisation, and mean and std with the model; "
        "for measured values, give --bits or --window"
    )


def could_be_resized(array: NDArray[Any]) -> bool:
    """Whether these could be grey levels that were resized as floats."""
    if array.dtype.kind != "f" or not -_OVERSHOOT <= array.min() <= array.max() <= 255 + _OVERSHOOT:
        return False
    # Overshoot is confined to edges, so clipping it changes little.
    sample = array[spread(len(array), 32)].astype(np.float32)
    return bool(np.abs(sample - sample.clip(0, 255)).mean() < 2)


def open_npy(path: Path) -> NDArray[Any]:
    """Mapped, so that only the images in use are in memory."""
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except OSError:
        raise
    except Exception as error:  # a damaged header is parsed as Python
        raise InputError(
            f"cannot read {path} as an array of numbers ({one_line(error)})"
        ) from error
    return array


@contextmanager
def open_npz(path: Path) -> Iterator[Any]:
    """Its arrays are read when they are asked for, so their faults are caught too."""
    # The zip and array readers raise every kind on damaged files.
    with as_input_error(f"{path} is not a readable .npz file", Exception):
        require_modest_archive(path)
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            yield archive


def from_npz(path: Path, depth: Depth, label_count: int | None) -> Dataset:
    with open_npz(path) as archive:
        images, labels = pick_keys(path, archive.files)
        own = None if labels is None else np.atleast_1d(archive[labels])
        count = label_count if own is None else len(own)
        dataset = from_arrays(archive[images], depth, f"{images!r} in {path}", count)
        if own is not None:
            dataset = with_labels(dataset, own)
        return replace(dataset, source=str(path)).noting(*notes_on_keys(path, archive.files))


def notes_on_keys(path: Path, keys: list[str]) -> list[str]:
    images, labels = pick_keys(path, keys)
    if not (others := [repr(key) for key in keys if key not in (images, labels)]):
        return []
    return [f"Of {path.name}, {images!r} and {labels!r} were used, and not {some(others)}."]


def pick_keys(path: Path, keys: list[str]) -> tuple[str, str | None]:
    if len(keys) == 1:
        return keys[0], None
    spelt = {key.lower(): key for key in keys}
    for images, labels in _KEYS.items():
        if images in spelt and labels in spelt:
            return spelt[images], spelt[labels]
    # Going on without labels that are there under another name would change the result.
    raise InputError(f"{path} holds {keys}: name its arrays 'images' and 'labels'")
