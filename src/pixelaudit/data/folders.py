"""Image files: alone, in a flat folder, in a folder for each class, or listed in a table."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pixelaudit.core.errors import InputError, UnreadableError
from pixelaudit.data.dataset import Dataset
from pixelaudit.data.depth import Depth
from pixelaudit.data.folder_tables import find_table, require_no_unused_table
from pixelaudit.data.formats import deep_samples, read_image, upright_size
from pixelaudit.data.label_table import LabelTable
from pixelaudit.data.labels import with_labels
from pixelaudit.data.listing import list_images, subfolders
from pixelaudit.data.wording import left_out_notes, printable, some

_SPLIT = re.compile(
    r"((seg|data|images?|imgs?)[ _-])?(train(ing)?|val(id(ation)?)?|test(ing)?|eval|dev|holdout)"
    r"[ _-]?(set|split|data|images?|imgs?|\d+)?",
    re.IGNORECASE,
)
_ALSO_CLASS_NAMES = ("train", "valid")


def from_file(path: Path, depth: Depth) -> Dataset:
    depth, notes = depth.settled(str(path), 1, lambda _: deep_samples(path))
    try:
        image = read_image(path, depth)
    except UnreadableError as error:
        raise InputError(f"{path} is {error}") from error
    return Dataset(str(path), [printable(path.name)], lambda _: image, channels=3, notes=notes)


def from_folder(root: Path, labels: str | None, depth: Depth) -> Dataset:
    """`labels` is a table, a table and its column as TABLE:COLUMN, or the own table's column."""
    listing = list_images(root)
    files, others = listing.images, listing.others
    if table := find_table(root, listing, labels):
        dataset = _from_table(root, files, table, depth)
        used = table.path.absolute()
        others = [file for file in others if (root / file).absolute() != used]
    else:
        require_no_unused_table(root, listing)
        is_flat = not any("/" in file for file in files)
        dataset = of_files(root, files, depth) if is_flat else _from_classes(root, files, depth)
    return dataset.noting(*left_out_notes(others))


def of_files(root: Path, files: Sequence[str], depth: Depth) -> Dataset:
    depth, notes = depth.settled(str(root), len(files), lambda i: deep_samples(root / files[i]))
    return Dataset(
        source=str(root),
        names=[file if file.isascii() else printable(file) for file in files],
        read=lambda index: read_image(root / files[index], depth),
        channels=3,
        measure=lambda index: upright_size(root / files[index]),
        notes=notes,
    )


def _from_table(root: Path, files: Sequence[str], table: LabelTable, depth: Depth) -> Dataset:
    labels = dict(sorted(table.labels.items()))
    values, listed = list(labels.values()), [files[index] for index in labels]
    is_numeric = all(isinstance(value, int) for value in values)
    notes = [f"The labels are from {table.column} of {printable(table.path.name)}."]
    if unlisted := [file for index, file in enumerate(files) if index not in labels]:
        notes.append(
            f"{len(unlisted):,} of the folder's images are not in {printable(table.path.name)}, "
            f"and were left out: {some(unlisted)}."
        )
    if table.absent:
        notes.append(
            f"{len(table.absent):,} of the table's rows name images that are not in the folder, "
            f"and were left out: {some(table.absent)}."
        )
    folders = sorted({file.partition("/")[0] for file in listed})
    if len(splits := list(filter(_SPLIT.fullmatch, folders))) > 1:
        notes.append(f"The table lists images of several splits, taken together: {some(splits)}.")
    dataset = of_files(root, listed, depth).noting(*notes)
    if table.class_names:
        marks = np.zeros((len(values), len(table.class_names)), np.uint8)
        for row, columns in zip(marks, values, strict=True):
            row[np.array(columns, int)] = 1
        return replace(
            with_labels(dataset, marks),
            label_names=table.class_names,
            labels_are_indices=False,
            has_model_indices=False,
        )
    return with_labels(dataset, values if is_numeric else list(map(str, values)))


def _from_classes(root: Path, files: Sequence[str], depth: Depth) -> Dataset:
    if "/" not in files[0]:
        raise InputError(
            f"{root} has images of its own ({files[0]}) and in folders ({files[-1]}): "
            "keep to one or the other"
        )
    folders = subfolders(root)
    nested = sorted({file.rpartition("/")[0] for file in files} - set(folders))
    notes = _require_no_splits(root, folders, nested)
    if nested:
        notes.append(f"Nested folders were merged into the class above them: {some(nested)}.")
    places = {name: place for place, name in enumerate(folders)}
    return replace(
        of_files(root, files, depth).noting(*notes),
        labels=np.array([places[file.partition("/")[0]] for file in files]),
        label_names=list(map(printable, folders)),
        labels_are_indices=False,
    )


def _require_no_splits(root: Path, folders: Sequence[str], nested: Sequence[str]) -> list[str]:
    """One folder of trains among other classes is a class, and gets a note."""
    if not (splits := list(filter(_SPLIT.fullmatch, folders))):
        return []
    has_classes = any(folder.startswith(f"{splits[0]}/") for folder in nested)
    is_lone = len(splits) == 1 < len(folders)
    if is_lone and splits[0].lower() in _ALSO_CLASS_NAMES and not has_classes:
        return [f"The folder {splits[0]!r} was taken as a class."]
    raise InputError(
        f"{root} holds splits and not classes ({some(splits)}): give one, such as "
        f"{root / splits[-1]}, or label the images in a table (--labels)"
    )
