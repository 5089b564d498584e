"""Images that are fetched one by one: a PyTorch `Dataset`, or a list of PIL images."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from pixelaudit.core.arrays import Pixels, to_bytes
from pixelaudit.core.errors import InputError, one_line
from pixelaudit.data.arrays import as_batch, plain_numbers, scale_to_bytes
from pixelaudit.data.dataset import Dataset, Numbers, UnreadableError
from pixelaudit.data.files import as_viewed

_IMAGE_KEYS = ("image", "img", "pixel_values", "x")
_LABEL_KEYS = ("label", "labels", "target", "y")
_LOOKED_AT, _MOST_TRIED = 8, 100


def is_itemised(source: Any) -> bool:
    if isinstance(source, list | tuple):
        first = source[0] if source else None
        return isinstance(first, Image.Image | Mapping) or (
            isinstance(first, tuple) and len(first) == 2
        )
    return (
        hasattr(source, "__getitem__")
        and not hasattr(source, "__array__")
        and not isinstance(source, Mapping)
    )


def from_items(items: Any) -> Dataset:
    """An item is an image, an (image, label) pair or a dict. Labels are read with their images."""
    source = f"the {type(items).__name__}"
    if not hasattr(items, "__len__") or not len(items):
        raise InputError(f"{source} holds no images, or cannot say how many")

    @lru_cache(maxsize=1)
    def fetch(index: int) -> tuple[Any, Any]:
        try:
            image, label = _split(items[index], source)
            return (as_viewed(image) if isinstance(image, Image.Image) else image), label
        except InputError:
            raise
        except Exception as error:  # the user's own code
            raise UnreadableError(f"not readable ({one_line(error)})") from error

    def numbers(index: int) -> Any:
        return as_batch(
            np.asarray(plain_numbers(fetch(index)[0]))[None], f"item {index} of {source}"
        )[0]

    first = {}
    problem = ""
    for index in range(min(_MOST_TRIED, len(items))):
        try:
            first[index] = numbers(index), fetch(index)[1]
        except UnreadableError as error:
            problem = str(error)
        if len(first) == _LOOKED_AT:
            break
    if not first:
        raise InputError(f"the first items of {source} are {problem}")
    # One dark image could not tell 0..1 from 0..255.
    scale = min((scale_to_bytes(image, source) for image, _ in first.values()))

    def read(index: int) -> Pixels:
        image = numbers(index)
        if scale_to_bytes(image, f"item {index} of {source}") < scale:
            raise InputError(f"item {index} of {source} is on 0..255, and the first are on 0..1")
        return np.array(image if image.dtype == np.uint8 else to_bytes(image * scale), order="C")

    def measure(index: int) -> tuple[int, int] | None:
        return first[index][0].shape[:2] if index in first else None

    has_labels = any(label is not None for _, label in first.values())
    names = _class_names(items)
    return Dataset(
        source,
        Numbers(len(items)),
        read,
        channels=max((image.shape[2] for image, _ in first.values())),
        label_names=None if names is None or not has_labels else names,
        measure=measure,
        read_label=(lambda index: plain_numbers(fetch(index)[1])) if has_labels else None,
    )


def _class_names(items: Any) -> list[str] | None:
    """A `Subset` has a dataset, and a `ConcatDataset` several."""
    if hasattr(items, "classes"):
        return list(map(str, items.classes))
    parts = [items.dataset] if hasattr(items, "dataset") else getattr(items, "datasets", ())
    found = list(map(_class_names, parts))
    if any(names != found[0] for names in found):
        raise InputError(f"the parts of the {type(items).__name__} have different classes")
    return found[0] if found else None


def _split(item: Any, source: str) -> tuple[Any, Any]:
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    if not isinstance(item, Mapping):
        return item, None
    image, label = (
        next((item[k] for k in keys if k in item), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS)
    )
    if image is None or (label is None and len(item) > 1):
        raise InputError(
            f"the items of {source} have the keys {list(item)}: use 'image' and 'label'"
        )
    return image, label
