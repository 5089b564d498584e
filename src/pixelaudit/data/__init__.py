"""Images in: arrays, archives, files, folders and datasets, all as one `Dataset`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from pixelaudit.core.errors import InputError
from pixelaudit.data.arrays import from_arrays, from_npz, open_npy
from pixelaudit.data.cifar import batch_files, from_cifar
from pixelaudit.data.dataset import Dataset
from pixelaudit.data.depth import Depth, Window
from pixelaudit.data.folders import from_file, from_folder
from pixelaudit.data.idx import from_idx, idx_images, is_idx, read_idx
from pixelaudit.data.items import from_items, is_itemised
from pixelaudit.data.labels import counted_from, with_labels
from pixelaudit.data.listing import notes_on_the_rest
from pixelaudit.data.parquet import from_parquet
from pixelaudit.data.refusals import refuse_other_forms

__all__ = ["Dataset", "open_data"]


def open_data(
    source: Any,
    labels: Any = None,
    *,
    bits: int | None = None,
    window: Window | None = None,
    first_label: int | None = None,
) -> Dataset:
    """Open any data source. `labels`, if given, replace those that it holds.

    They are an array, an `.npy` or idx file, a folder's table of labels (`TABLE` or
    `TABLE:COLUMN`), or the name of a column or key. `first_label` is the number that means the
    model's first class. `bits` or `window` says which values are black and white.
    """
    dataset = _labelled(source, labels, Depth.stated(bits, window))
    return dataset if first_label is None else counted_from(dataset, first_label)


def _labelled(source: Any, labels: Any, depth: Depth) -> Dataset:
    is_named = isinstance(source, str | os.PathLike) and isinstance(
        labels, str | os.PathLike | None
    )
    paths = {"data": str(source), "labels": labels and str(labels)} if is_named else {}
    try:
        place = None
        if isinstance(labels, str | os.PathLike):
            file = Path(labels).expanduser()
            if file.suffix.lower() == ".npy" or is_idx(file):
                if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
                    raise InputError(
                        "a folder's files have no order of their own: label them in a CSV"
                    )
                labels = read_idx(file) if is_idx(file) else open_npy(file)
            elif isinstance(source, str | os.PathLike) or _holds_dicts(source):
                place, labels = os.fspath(labels), None
        dataset = _open(source, place, labels, depth)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or source}: {error.strerror}") from error
    if labels is None:
        return replace(dataset, paths={**(paths or dataset.paths), **depth.as_text})
    if dataset.has_labels:
        dataset = dataset.noting("The labels that were given replaced the data's own.")
    return replace(with_labels(dataset, labels), paths={**paths, **depth.as_text})


def _holds_dicts(source: Any) -> bool:
    has_items = is_itemised(source) and hasattr(source, "__len__") and len(source) > 0
    return has_items and isinstance(source[0], Mapping)


def _open(source: Any, place: str | None, labels: Any, depth: Depth) -> Dataset:
    """`place` says where in the source its labels are, and `labels` are values to replace them."""
    if isinstance(source, Dataset):
        if not depth.as_text.items() <= source.paths.items():
            raise InputError(f"{source.source} is already open: give bits or window to open_data")
        return source
    is_listed = isinstance(labels, list | tuple) or getattr(labels, "ndim", 0) > 0
    label_count = len(labels) if is_listed else None
    if isinstance(source, str | os.PathLike):
        return _from_path(Path(source).expanduser(), place, depth, label_count)
    if hasattr(source, "batch_sampler"):
        raise InputError("a DataLoader may shuffle and drop images: give its .dataset")
    items = [source] if isinstance(source, Image.Image) else source
    if is_itemised(items):
        return from_items(items, depth, place, has_other_labels=labels is not None)
    return from_arrays(items, depth, label_count=label_count)


def _from_path(path: Path, labels: str | None, depth: Depth, label_count: int | None) -> Dataset:
    suffix, (name, _, split) = path.suffix.lower(), str(path).partition(":")
    if not path.exists() and name != "cifar10":
        raise InputError(f"{path} does not exist")
    if tables := _parquet_files(path):
        return from_parquet(path, tables, labels, depth).noting(*notes_on_the_rest(path, tables))
    refuse_other_forms(path)
    idx_file = idx_images(path)
    if path.is_dir() and not batch_files(path) and not idx_file:
        return from_folder(path, labels, depth)
    if not path.exists():
        from pixelaudit.data.download import fetch_cifar10

        dataset = from_cifar(fetch_cifar10(split or "test"), depth)
        if not split:
            dataset = dataset.noting("The images are CIFAR-10's test batch.")
    elif batches := batch_files(path):
        dataset = from_cifar(batches, depth)
        if path.is_dir():
            used = f"The images are those of {', '.join(batch.name for batch in batches)}."
            dataset = dataset.noting(used, *notes_on_the_rest(path, batches))
    elif idx_file:
        dataset = from_idx(idx_file, depth, has_other_labels=label_count is not None)
        if path.is_dir():
            dataset = dataset.noting(f"The images are those of {idx_file.name}.")
    elif suffix == ".npy":
        dataset = from_arrays(open_npy(path), depth, str(path), label_count)
    else:
        dataset = from_npz(path, depth, label_count) if suffix == ".npz" else from_file(path, depth)
    if labels is not None and len(dataset) > 1:
        raise InputError(f"a table of labels goes with a folder; {path} takes an .npy of them")
    if labels is not None:
        return with_labels(dataset, int(labels) if labels.isdecimal() else labels)
    return dataset


def _parquet_files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(path.glob("[!.]*.parquet"))
    return [path] if path.suffix.lower() == ".parquet" else []
