"""Turns the labels that come with data into the model's class indices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Ints
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError
from pixelaudit.data.dataset import Dataset

LabelOf = Callable[[int], int]


def with_labels(dataset: Dataset, labels: Any) -> Dataset:
    """Accepts indices, one-hot rows or class names."""
    array = np.atleast_1d(labels.numpy(force=True) if hasattr(labels, "detach") else labels)
    dataset = replace(dataset, read_label=None)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.shape != (len(dataset),):
        raise InputError(
            f"there are {len(dataset)} images, but the labels have shape {array.shape}: "
            "give one label for each image"
        )
    if array.dtype.kind in "USO":
        names, indices = np.unique(array.astype(str), return_inverse=True)
        return replace(
            dataset, labels=indices, label_names=names.tolist(), labels_are_indices=False
        )
    if array.dtype.kind not in "biuf" or not (np.isfinite(array) & (array == array // 1)).all():
        raise InputError("labels must be whole numbers or class names")
    indices = array.astype(np.int64)
    return replace(dataset, labels=indices, label_names=None, labels_are_indices=True)


def match_labels(dataset: Dataset, classes: Classes) -> tuple[LabelOf | None, Classes, list[str]]:
    """Each image's class for this model, the classes with the best names known, and notes."""
    if dataset.read_label is not None:
        table, notes = None, list[str]()
        if dataset.label_names is not None:
            table, classes, notes = _match_all(
                dataset, np.arange(len(dataset.label_names)), classes
            )
        return _as_read(dataset, dataset.read_label, table, classes), classes, notes
    if dataset.labels is None:
        return None, classes, []
    labels, classes, notes = _match_all(dataset, dataset.labels, classes)
    return labels.item, classes, notes


def _as_read(
    dataset: Dataset, read: Callable[[int], Any], table: Ints | None, classes: Classes
) -> LabelOf:
    """`table` has the model's class for each of the dataset's own."""

    def label_of(index: int) -> int:
        value = np.ravel(read(index))
        is_one_hot = len(value) > 1 and np.isin(value, (0, 1)).all() and value.sum() == 1
        label = (
            int(value.argmax()) if is_one_hot else value.tolist()[0] if len(value) == 1 else None
        )
        if isinstance(label, str):
            return classes.index(label)
        if label is None or label % 1:
            raise InputError(f"item {index} of {dataset.source} has the label {value}, not a class")
        is_named = table is not None and 0 <= label < len(table)
        return classes.index(int(table[int(label)] if is_named and table is not None else label))

    return label_of


def _match_all(dataset: Dataset, labels: Ints, classes: Classes) -> tuple[Ints, Classes, list[str]]:
    names = dataset.label_names
    notes: list[str] = []
    # Indices stand only if the names say nothing against them.
    if (
        names is not None
        and classes.names
        and not (dataset.labels_are_indices and _fit(names, classes))
    ):
        present = set(labels.tolist())
        matched = [classes.index(name) if i in present else -1 for i, name in enumerate(names)]
        labels = np.array(matched)[labels]
    elif names is not None and all(name.isdecimal() for name in names):
        numbers = [int(name) for name in names]
        labels = np.array(numbers)[labels]
        if numbers != sorted(numbers):
            notes.append(
                "Classes named by numbers are taken as those numbers. If the model learnt them in "
                "text order (0, 1, 10, 11, 2, ...), give that order with --classes."
            )
    elif names is not None and not classes.names and len(names) == classes.count:
        classes = Classes(classes.count, tuple(names))
        if not dataset.labels_are_indices:
            notes.append(
                f"The model has no class names, so the data's are taken in sorted order: "
                f"{_some(names)}."
            )
    elif not dataset.labels_are_indices:
        raise InputError(
            f"{dataset.source} names {len(names or ())} classes ({_some(names or ())}) and the "
            f"model has {classes.count} without names: give its class names in order (--classes)"
        )
    low, high = int(labels.min()), int(labels.max())
    if low < 0 or high >= classes.count:
        hint = "; do they count from 1?" if low > 0 and high == classes.count else ""
        raise InputError(
            f"the labels run from {low} to {high}, "
            f"but the model's classes run from 0 to {classes.count - 1}{hint}"
        )
    return labels, classes, notes


def _fit(names: Sequence[str], classes: Classes) -> bool:
    """Whether they could be the model's classes in its order, some under other names."""
    in_place = (
        classes.is_called(i, name) or not classes.knows(name) for i, name in enumerate(names)
    )
    return len(names) == classes.count and all(in_place)


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (", ..." if len(names) > 3 else "")
