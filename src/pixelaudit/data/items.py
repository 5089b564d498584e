"""Images that are fetched one by one: a PyTorch `Dataset`, or a list of PIL images."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import Image

from pixelaudit.core.arrays import Pixels, to_bytes
from pixelaudit.core.errors import InputError, UnreadableError, one_line
from pixelaudit.data.arrays import as_batch, could_be_resized, plain_numbers, scale_to_bytes
from pixelaudit.data.columns import label_column
from pixelaudit.data.dataset import Dataset, Numbers
from pixelaudit.data.depth import Depth, Samples, spread
from pixelaudit.data.samples import samples_of

_IMAGE_KEYS = ("image", "img", "pixel_values", "x")
_LOOKED_AT, _MOST_TRIED, _COMPARED = 8, 100, 64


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


def from_items(items: Any, depth: Depth, key: str | None, has_other_labels: bool) -> Dataset:
    """An item is an image, an (image, label) pair or a dict. Labels are read with their images.

    `key` is that of a dict's label, if the user has named one.
    """
    source = f"the {type(items).__name__}"
    if not hasattr(items, "__len__") or not len(items):
        raise InputError(f"{source} holds no images, or cannot say how many")

    @cache
    def label_key(keys: tuple[Any, ...]) -> Any:
        return None if has_other_labels else _label_key(items, keys, source, key)

    @lru_cache(maxsize=1)
    def fetch(index: int) -> tuple[Samples, bool, Any]:
        """The image, whether it is a plain array, and its label."""
        try:
            image, label = _split(items[index], source, label_key)
            if isinstance(image, Image.Image):
                return samples_of(image), False, label
            array = np.atleast_3d(np.asarray(plain_numbers(image)))
        except InputError:
            raise
        except Exception as error:  # the user's own code
            raise UnreadableError(f"not readable ({one_line(error)})") from error
        return Samples(as_batch(array[None], f"item {index} of {source}")[0]), True, label

    def has_own_scale(is_array: bool) -> bool:
        return is_array and depth.range is None

    def deep_samples(index: int) -> Samples | None:
        try:
            samples, is_array, _ = first.get(index) or fetch(index)
        except UnreadableError:
            return None
        return samples if samples.is_deep and not has_own_scale(is_array) else None

    first = _first_readable(fetch, len(items), source)
    depth, notes = depth.settled(source, len(items), deep_samples, glance=first)
    # One dark image could not tell 0..1 from 0..255.
    arrays = [samples.values for samples, is_array, _ in first.values() if has_own_scale(is_array)]
    scale = scale_to_bytes(np.concatenate(arrays, None)[None], source) if arrays else None

    def read(index: int) -> Pixels:
        (samples, is_array, _), name = fetch(index), f"item {index} of {source}"
        if not has_own_scale(is_array):
            return np.array(depth.pixels(samples, name), order="C")
        image = samples.values
        is_levels = scale == 1 and image.max() > 1.001 and could_be_resized(image)
        own = 1 if is_levels else scale_to_bytes(image, name)
        if scale is not None and own < scale:
            raise InputError(f"{name} is on 0..255, and the first are on 0..1")
        if scale is not None and own > scale and (image % 1).any():
            raise InputError(f"{name} is on 0..1, and the first are on 0..255")
        levels = image if image.dtype == np.uint8 else image * (scale or own)
        return np.array(to_bytes(levels), order="C")

    shapes = {index: samples.values.shape for index, (samples, _, _) in first.items()}
    has_labels = any(label is not None for _, _, label in first.values())
    if has_labels and isinstance(item := items[min(first)], Mapping):
        notes.append(f"The labels are from the items' key {label_key(tuple(item))!r}.")
    names = _class_names(items)
    return Dataset(
        source,
        Numbers(len(items)),
        read,
        channels=max(shape[2] for shape in shapes.values()),
        label_names=None if names is None or not has_labels else names,
        measure=lambda index: shapes[index][:2] if index in shapes else None,
        read_label=(lambda index: plain_numbers(fetch(index)[2])) if has_labels else None,
        notes=notes,
    )


def _first_readable(fetch: Callable[[int], Any], count: int, source: str) -> dict[int, Any]:
    first, problem = {}, ""
    for index in range(min(_MOST_TRIED, count)):
        try:
            first[index] = fetch(index)
        except UnreadableError as error:
            problem = str(error)
        if len(first) == _LOOKED_AT:
            break
    if not first:
        raise InputError(f"the first items of {source} are {problem}")
    return first


def _class_names(items: Any) -> list[str] | None:
    """A `Subset` has a dataset, and a `ConcatDataset` several."""
    if hasattr(items, "classes"):
        return list(map(str, items.classes))
    parts = [items.dataset] if hasattr(items, "dataset") else getattr(items, "datasets", ())
    found = list(map(_class_names, parts))
    if any(names != found[0] for names in found):
        raise InputError(f"the parts of the {type(items).__name__} have different classes")
    return found[0] if found else None


def _split(item: Any, source: str, label_key: Callable[[tuple[Any, ...]], Any]) -> tuple[Any, Any]:
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    if not isinstance(item, Mapping):
        return item, None
    return item[_image_key(tuple(item), source)], item.get(label_key(tuple(item)))


def _image_key(keys: tuple[Any, ...], source: str) -> str:
    if (key := next((key for key in _IMAGE_KEYS if key in keys), None)) is None:
        raise InputError(
            f"the items of {source} have the keys {list(keys)}: use 'image' and 'label'"
        )
    return key


def _label_key(items: Any, keys: tuple[Any, ...], source: str, stated: str | None) -> Any:
    others = [key for key in keys if key != _image_key(keys, source)]

    @cache
    def compared() -> list[list[Any]]:
        rows = []
        for index in spread(len(items), _COMPARED):
            with suppress(Exception):  # such an item is reported when the run reaches it
                item = items[index]
                rows.append([plain_numbers(item[key]) for key in others])
        return rows

    def values(place: int) -> list[Any]:
        return [row[place] for row in compared()]

    place = label_column(source, list(map(str, others)), values, stated, 'labels="KEY"')
    return None if place is None else others[place]
