"""The labels of a model that finds any number of them in an image."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError
from pixelaudit.data.dataset import Dataset
from pixelaudit.data.labels import is_multi_hot, match_labels

LabelsOf = Callable[[int], list[int]]


def match_label_sets(
    dataset: Dataset, classes: Classes
) -> tuple[LabelsOf | None, Classes, list[str]]:
    """As `match_labels`. An image has a 0 or 1 for each label, their names in one cell, or one."""
    if dataset.labels is not None and dataset.label_names is not None and classes.names:
        sets, cells = [_named_in(cell, classes) for cell in dataset.label_names], dataset.labels
        return lambda index: sets[cells[index]], classes, []
    if _could_be_marks(dataset):
        raise InputError(
            "the labels are one column of 0 and 1, which could mark one label or number two: give "
            f"a column for each of the model's {classes.count} labels"
        )
    label_of, classes, notes = match_labels(dataset, classes)
    if label_of is None:
        return None, classes, notes
    if (read := dataset.read_label) is None:
        return lambda index: [label_of(index)], classes, notes
    # The model's label for each of the data's columns.
    columns = len(dataset.label_names or range(classes.count))
    by_place = replace(dataset, read_label=lambda place: np.arange(columns) == place)
    label_at = match_labels(by_place, classes)[0]
    assert label_at is not None

    def labels_of(index: int) -> list[int]:
        if len(marks := np.ravel(read(index))) == 1:
            return [label_of(index)]
        if len(marks) != columns or not is_multi_hot(marks):
            raise InputError(
                f"{dataset.names[index]} has the labels {marks!s:.80}: give each image a 0 or a 1 "
                f"for each of the model's {classes.count} labels"
            )
        return sorted(map(label_at, np.flatnonzero(marks).tolist()))

    return labels_of, classes, notes


def _could_be_marks(dataset: Dataset) -> bool:
    are_numbers = dataset.label_names is None and not dataset.has_model_indices
    return are_numbers and dataset.labels is not None and is_multi_hot(dataset.labels)


def _named_in(cell: str, classes: Classes) -> list[int]:
    if classes.knows(cell):
        return [classes.index(cell)]
    if cell.strip().casefold() in ("", "none", "no finding"):
        return []
    names = re.split("[|;,]", cell) if re.search("[|;,]", cell) else cell.split()
    return sorted({classes.index(name) for name in names if name.strip()})
