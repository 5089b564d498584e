"""Turns the labels that come with data into the model's class indices."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Ints
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, UnreadableError
from pixelaudit.data.dataset import Dataset
from pixelaudit.data.depth import spread
from pixelaudit.data.wording import some

LabelOf = Callable[[int], int]
_LABELS_SAMPLED = 256


def is_multi_hot(marks: NDArray[Any]) -> bool:
    return marks.dtype.kind in "biuf" and bool(np.isin(marks, (0, 1)).all())


def with_labels(dataset: Dataset, labels: Any) -> Dataset:
    """Accepts indices, class names, or rows of 0 and 1."""
    array = np.atleast_1d(labels.numpy(force=True) if hasattr(labels, "detach") else labels)
    dataset = replace(dataset, read_label=None, has_model_indices=False)
    headings = list(getattr(labels, "columns", ()))
    if len(headings) > 1 and all(isinstance(heading, str) for heading in headings):
        by_place = with_labels(dataset, array)  # a DataFrame's columns may be in another order
        return replace(
            by_place, label_names=headings, labels_are_indices=True, has_model_indices=False
        )
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        array, dataset = array.argmax(axis=1), replace(dataset, has_model_indices=True)
    elif array.ndim == 2 and len(array) == len(dataset) and is_multi_hot(array):
        rows = replace(dataset, labels=None, label_names=None, has_model_indices=True)
        return replace(rows, read_label=array.__getitem__)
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


def counted_from(dataset: Dataset, first: int) -> Dataset:
    """For labels that are numbers, of which `first` means the model's first class."""
    if not isinstance(first, Integral):
        raise InputError(f"--first-label must be a whole number, not {first!r}")
    names, read = dataset.label_names, dataset.read_label
    are_numbers = names is None or all(name.isdecimal() for name in names)
    if not dataset.has_labels or dataset.has_model_indices or not are_numbers:
        raise InputError(f"--first-label is for labels that are numbers, unlike {dataset.source}'s")

    def shifted(labels: Any) -> Ints:
        numbers = np.asarray(labels)
        if numbers.dtype.kind not in "biuf":
            raise InputError(f"--first-label is for labels that are numbers, unlike {labels!r}")
        numbers = numbers if names is None else np.array(list(map(int, names)))[numbers]
        if numbers.min() < first:
            raise InputError(f"a label is {numbers.min()}, which is below --first-label {first}")
        return numbers - np.int64(first)

    return replace(
        dataset,
        labels=None if dataset.labels is None else shifted(dataset.labels),
        read_label=None if read is None else lambda index: shifted(read(index)),
        label_names=None,
        labels_are_indices=True,
        has_model_indices=True,
        paths={**dataset.paths, "first_label": str(first)},
    ).noting(f"The label {first} was taken as the model's first class.")


def match_labels(dataset: Dataset, classes: Classes) -> tuple[LabelOf | None, Classes, list[str]]:
    """Each image's class for this model, the classes with the best names known, and notes."""
    if dataset.read_label is not None:
        return _as_read(dataset, dataset.read_label, classes)
    if dataset.labels is None:
        return None, classes, []
    labels, classes, notes = _match_all(dataset, dataset.labels, classes)
    return labels.item, classes, notes


def _as_read(
    dataset: Dataset, read: Callable[[int], Any], classes: Classes
) -> tuple[LabelOf, Classes, list[str]]:
    table: list[int] = []  # the model's class for each of the dataset's own
    are_names, notes = False, list[str]()
    if dataset.label_names is not None:
        own, classes, notes = _match_all(dataset, np.arange(len(dataset.label_names)), classes)
        table = own.tolist()
    elif not dataset.has_model_indices and _has_misplaced_numbers(classes):
        are_names, notes = _numbers_are_names(_sampled_numbers(read, len(dataset)), classes)

    def label_of(index: int) -> int:
        value = np.ravel(read(index))
        is_one_hot = len(value) > 1 and np.isin(value, (0, 1)).all() and value.sum() == 1
        label = (
            int(value.argmax()) if is_one_hot else value.tolist()[0] if len(value) == 1 else None
        )
        if isinstance(label, str):
            return classes.index(label)
        if isinstance(label, int | float) and label % 1 == 0:
            number = int(label)
            if are_names and not is_one_hot:
                if classes.knows(str(number)):
                    return classes.index(number)
            elif 0 <= number < len(table):
                return table[number]
            elif 0 <= number < classes.count:
                return number
        if len(value) > 1 and is_multi_hot(value):
            raise InputError(
                f"{dataset.names[index]} has a 1 for {value.sum():g} classes, and the model "
                "answers one: if each output is a label, say --output multi-label. To audit "
                "one column of a table, say --labels TABLE:COLUMN"
            )
        raise InputError(
            f"item {index} of {dataset.source} has the label {value}, "
            f"which is not one of the model's {classes.count} classes"
        )

    return label_of, classes, notes


def _sampled_numbers(read: Callable[[int], Any], count: int) -> list[int]:
    numbers = []
    for index in spread(count, _LABELS_SAMPLED):
        with suppress(UnreadableError):
            value = np.ravel(read(index))
            if len(value) == 1 and value.dtype.kind in "biuf" and np.isfinite(value[0]):
                numbers.append(int(value[0]))
    return numbers


def _has_misplaced_numbers(classes: Classes) -> bool:
    """Whether a number could be one class's name, and another's index or none."""
    return any(
        name.strip().removeprefix("-").isdecimal() and int(name) != index
        for index, name in enumerate(classes.names)
    )


def _numbers_are_names(numbers: Sequence[int], classes: Classes) -> tuple[bool, list[str]]:
    """The labels are judged together: one by one, a name and an index could fall on one class."""
    if not numbers or not _has_misplaced_numbers(classes):
        return False, []
    if unknown := [number for number in numbers if not classes.knows(str(number))]:
        return False, [f"The labels were taken as indices, as no class is named {unknown[0]}."]
    return True, ["The labels were matched to the classes that have those numbers as names."]


def _match_all(dataset: Dataset, labels: Ints, classes: Classes) -> tuple[Ints, Classes, list[str]]:
    names = dataset.label_names
    notes: list[str] = []
    if dataset.has_model_indices:
        pass
    elif names is None:
        numbers, places = np.unique(labels, return_inverse=True)
        are_names, notes = _numbers_are_names(numbers.tolist(), classes)
        if are_names:
            labels = np.array(list(map(classes.index, numbers.tolist())))[places]
    elif all(name.isdecimal() for name in names) and not all(map(classes.knows, names)):
        numbers = np.array([int(name) for name in names])
        labels = numbers[labels]
        if (np.diff(numbers) < 0).any() or _has_misplaced_numbers(classes):
            notes.append("The numbers that name the data's classes were taken as class indices.")
    elif classes.names:
        # Indices stand only if the names say nothing against them.
        if not (dataset.labels_are_indices and _fit(names, classes)):
            present = set(labels.tolist())
            matched = [classes.index(name) if i in present else -1 for i, name in enumerate(names)]
            labels = np.array(matched)[labels]
    elif len(names) == classes.count:
        classes = Classes(classes.count, tuple(names))
        if not dataset.labels_are_indices:
            order = "sorted order" if list(names) == sorted(names) else "their own order"
            notes.append(
                f"The model has no class names, so the data's were taken in {order}: "
                f"{some(list(map(repr, names)))}."
            )
    elif not dataset.labels_are_indices:
        raise InputError(
            f"{dataset.source} names {len(names)} classes ({some(list(map(repr, names)))}) and the "
            f"model has {classes.count} without names: give its class names in order (--classes)"
        )
    low, high = int(labels.min()), int(labels.max())
    if low < 0 or high >= classes.count:
        is_one_based = low > 0 and high == classes.count
        hint = "; if they count from 1, say --first-label 1" if is_one_based else ""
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
