"""Images in: arrays, archives, files, folders and datasets, all as one `Dataset`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from pixelaudit.core.errors import InputError
from pixelaudit.data.arrays import from_arrays, from_npz, open_npy
from pixelaudit.data.cifar import batch_files, from_cifar
from pixelaudit.data.dataset import Dataset
from pixelaudit.data.folders import from_file, from_folder
from pixelaudit.data.items import from_items, is_itemised
from pixelaudit.data.labels import with_labels
from pixelaudit.data.parquet import from_parquet

__all__ = ["Dataset", "open_data"]


def open_data(source: Any, labels: Any = None) -> Dataset:
    """Open any data source. `labels`, if given, replace those that it holds.

    They are an array, an `.npy` file, a folder's table of labels, or a Parquet column's name.
    """
    is_named = isinstance(source, str | os.PathLike) and isinstance(
        labels, str | os.PathLike | None
    )
    paths = {"data": str(source), "labels": labels and str(labels)} if is_named else {}
    try:
        place = None
        if isinstance(labels, str | os.PathLike):
            if str(labels).lower().endswith(".npy"):
                if isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir():
                    raise InputError(
                        "a folder's files have no order of their own: label them in a CSV"
                    )
                labels = open_npy(Path(labels).expanduser())
            elif isinstance(source, str | os.PathLike):
                place, labels = os.fspath(labels), None
        dataset = _open(source, place)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or source}: {error.strerror}") from error
    if labels is not None:
        return replace(with_labels(dataset, labels), paths=paths)
    return replace(dataset, paths=paths or dataset.paths)


def _open(source: Any, labels: str | None) -> Dataset:
    if isinstance(source, Dataset):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_path(Path(source).expanduser(), labels)
    if hasattr(source, "batch_sampler"):
        raise InputError("a DataLoader may shuffle and drop images: give its .dataset")
    items = [source] if isinstance(source, Image.Image) else source
    return from_items(items) if is_itemised(items) else from_arrays(items)


def _from_path(path: Path, labels: str | None) -> Dataset:
    suffix, (name, _, split) = path.suffix.lower(), str(path).partition(":")
    if not path.exists() and name != "cifar10":
        raise InputError(f"{path} does not exist")
    if (
        tables := sorted(path.glob("*.parquet"))
        if path.is_dir()
        else [path] * (suffix == ".parquet")
    ):
        return from_parquet(path, tables, labels)
    if path.is_dir() and not batch_files(path):
        return from_folder(path, None if labels is None else Path(labels).expanduser())
    if not path.exists():
        from pixelaudit.data.download import fetch_cifar10

        dataset = from_cifar(fetch_cifar10(split or "test"))
    elif batches := batch_files(path):
        dataset = from_cifar(batches)
    elif suffix == ".npy":
        dataset = from_arrays(open_npy(path), str(path))
    else:
        dataset = from_npz(path) if suffix == ".npz" else from_file(path)
    if labels is not None and len(dataset) > 1:
        raise InputError(f"a table of labels goes with a folder; {path} takes an .npy of them")
    if labels is not None:
        return with_labels(dataset, int(labels) if labels.isdecimal() else labels)
    return dataset
