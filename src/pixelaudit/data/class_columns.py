"""Labels in a table that has a column of 0 and 1 for each class."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pixelaudit.data.columns import is_aside, is_never_labels, means_labels
from pixelaudit.data.json_table import Row

_WORDS = {"true": "1", "false": "0", "": "0"}
_DUMMY_PREFIX = re.compile("^(label|class|category|target)[_ ]", re.I)  # from `get_dummies`


@dataclass(frozen=True)
class ClassColumns:
    names: list[str]
    places: list[int]

    def marked(self, cells: Sequence[str]) -> list[int]:
        """The classes that have a 1 in this row: any number of them, as places in `names`."""
        return [index for index, place in enumerate(self.places) if _mark(cells, place) == 1]


def find_class_columns(
    header: Sequence[str], rows: Sequence[Row], file_column: int
) -> ClassColumns | None:
    """None if any other column could hold the labels."""
    if any(map(means_labels, header)):
        return None
    headed = [
        place
        for place, heading in enumerate(header)
        if place != file_column and not is_never_labels(heading)
    ]
    places = [p for p in headed if all(_mark(cells, p) in (0, 1) for _, cells in rows)]
    others = [header[place] for place in headed if place not in places]
    names = [header[place] for place in places]
    if len(places) < 2 or not all(map(is_aside, others)) or all(map(is_aside, names)):
        return None
    if all(map(_DUMMY_PREFIX.match, names)):
        names = [_DUMMY_PREFIX.sub("", name) for name in names]
    return ClassColumns(names, places)


def _mark(cells: Sequence[str], place: int) -> float | None:
    cell = cells[place].lower() if place < len(cells) else ""
    try:
        return float(_WORDS.get(cell, cell).replace(",", "."))
    except ValueError:
        return None
