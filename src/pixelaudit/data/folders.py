"""Image files: alone, in a flat folder, in a folder for each class, or listed in a table."""

import os
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path

import numpy as np

from pixelaudit.core.errors import InputError
from pixelaudit.data.dataset import Dataset, UnreadableError
from pixelaudit.data.files import SUFFIXES, read_image, upright_size
from pixelaudit.data.label_table import read_label_table
from pixelaudit.data.labels import with_labels

_SPLITS = ("train", "training", "val", "valid", "validation", "test", "testing")
_TABLES = ("labels.csv", "labels.tsv")


def from_file(path: Path) -> Dataset:
    try:
        image = read_image(path)
    except UnreadableError as error:
        raise InputError(f"{path} is {error}") from error
    return Dataset(str(path), [printable(path.name)], lambda _: image, channels=3)


def from_folder(root: Path, table: Path | None = None) -> Dataset:
    loose, folders, tables = _entries(root)
    if table is None and len(tables) > 1:
        raise InputError(f"{root} has {' and '.join(tables)}: say which to use (--labels)")
    if table is not None or tables:
        return _from_table(root, table or root / tables[0])
    if folders and not loose and all(folder.lower() in _SPLITS for folder in folders):
        raise InputError(
            f"{root} holds splits and not classes: give one, such as {root / folders[-1]}"
        )
    by_class = [list(_walk(root / name, f"{name}/", {root.resolve()})) for name in folders]
    sorted_files = [file for files in by_class for file in files]
    if loose and sorted_files:
        raise InputError(
            f"{root} has images of its own ({loose[0]}) and in folders ({sorted_files[0]}): "
            "keep to one or the other"
        )
    dataset = _of_files(root, loose or sorted_files)
    if loose:
        return dataset
    labels = np.repeat(np.arange(len(folders)), list(map(len, by_class)))
    names = list(map(printable, folders))
    return replace(dataset, labels=labels, label_names=names, labels_are_indices=False)


def _from_table(root: Path, table: Path) -> Dataset:
    files = images_under(root)
    labels = dict(sorted(read_label_table(table, files, SUFFIXES).items()))
    values = list(labels.values())
    is_numeric = all(isinstance(value, int) for value in values)
    dataset = _of_files(root, [files[index] for index in labels])
    unlisted = len(files) - len(labels)
    notes = [f"{unlisted:,} of the folder's images are not in {table.name}, and were left out."]
    labelled = with_labels(dataset, values if is_numeric else list(map(str, values)))
    return replace(labelled, notes=notes if unlisted else [])


def _of_files(root: Path, files: Sequence[str]) -> Dataset:
    if not files:
        raise InputError(f"{root} holds no images")
    return Dataset(
        source=str(root),
        names=[file if file.isascii() else printable(file) for file in files],
        read=lambda index: read_image(root / files[index]),
        channels=3,
        measure=lambda index: upright_size(root / files[index]),
    )


def images_under(root: Path) -> list[str]:
    """Their paths from `root`, in order. There is at least one."""
    if not (files := list(_walk(root, "", set()))):
        raise InputError(f"{root} holds no images")
    return files


def _walk(folder: Path, prefix: str, above: Set[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    images, folders, _ = _entries(folder)
    yield from (prefix + name for name in images)
    for name in folders:
        yield from _walk(folder / name, f"{prefix}{name}/", above | {real})


def _entries(folder: Path) -> tuple[list[str], list[str], list[str]]:
    """A folder's images, subfolders and tables of labels, without what systems leave there."""
    images, folders, tables = [], [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if (name := entry.name).startswith(".") or name in ("__MACOSX", "__pycache__"):
                continue
            if entry.is_dir():
                folders += [] if _holds_results(folder / name) else [name]
            elif name.lower().endswith(SUFFIXES):
                images.append(name)
            elif name.lower() in _TABLES:
                tables.append(name)
    return sorted(images), sorted(folders), sorted(tables)


def _holds_results(folder: Path) -> bool:
    """Our own pictures, saved inside the data, must not turn into a class."""
    homes = folder.iterdir() if folder.name == "runs" else [folder]
    marks = "run.sqlite", "map.npz", "pixels.json"
    return any((home / name).exists() for home in homes for name in marks)


def printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")
