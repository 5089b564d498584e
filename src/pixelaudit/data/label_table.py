"""A table of file names and labels, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from pixelaudit.core.errors import InputError
from pixelaudit.core.text_files import read_text
from pixelaudit.data.class_columns import find_class_columns
from pixelaudit.data.columns import is_never_labels, label_column, means_labels
from pixelaudit.data.files import SUFFIXES
from pixelaudit.data.json_table import JSON_SUFFIXES, Row, json_rows
from pixelaudit.data.wording import some

SPREADSHEETS = (".xlsx", ".xls", ".ods")
_MAX_BYTES = 512 * 2**20
_FILE_HEADING = r"id|(file|image|img|path|name).*"
_PLAIN_FILE_HEADING = r"(file|image|img)?[ _-]?(name|path|id)|file|image|img"
_SAMPLE_ROWS = 200
_AMBIGUOUS = -1
_MISSING = re.compile(r"|NaN|nan|N/?A|n/a|NULL|#[A-Z/0]+[!?]?")
# Kaggle's ImageNet tables follow each WordNet id with the four edges of a box.
_BOXES = re.compile(r"([^\W\d]\w*( -?[\d.]+){4}( |$))+")

Label = int | str | tuple[int, ...]  # the last is the columns that have a 1


class NoLabelsError(InputError):
    """The file does not pair the folder's images with anything that could be a label."""


@dataclass(frozen=True)
class LabelTable:
    path: Path
    labels: dict[int, Label]  # by the image's index
    column: str  # as a note names it
    absent: list[str]  # the images that it lists and the folder lacks
    class_names: list[str]  # if it has a column for each class; the labels then index these


def read_label_table(
    path: Path, files: Sequence[str], stated: str | None = None, *, may_lack_labels: bool = False
) -> LabelTable:
    """The labels of those `files` that the table lists, from the `stated` column if there is one.

    A lone column beside the files is the labels, unless the table `may_lack_labels` and the
    column's heading rules that out.
    """
    index = _FileIndex(files)
    header, rows, column = _read_rows(path, index, stated)
    class_columns = None if stated else find_class_columns(header, rows, column)
    if class_columns is None:
        chosen = _find_labels(path, header, rows, column, stated, may_lack_labels)
        described = (
            f"the column {name!r}" if (name := _cell(header, chosen)) else f"column {chosen + 1}"
        )
    else:
        described = f"the columns {some(class_columns.names)}"

    def label_in(cells: list[str], place: str) -> Label:
        name = _cell(cells, column)
        if class_columns is not None:
            return tuple(class_columns.marked(cells))
        if _MISSING.fullmatch(_cell(cells, chosen)):
            raise InputError(f"{place}: {name} has no label")
        if chosen == len(header) - 1 and _cell(cells, chosen + 1).isdecimal():
            raise InputError(f"{place}: {name} has a second number after its label; give it one")
        return _label(cells[chosen], place)

    labels: dict[int, Label] = {}
    lines: dict[int, int] = {}
    absent: dict[str, int] = {}
    for line, cells in rows:
        name, place = _cell(cells, column), f"{path}, line {line}"
        if (found := index.find(name)) is None:
            absent.setdefault(name, line)
            continue
        if found == _AMBIGUOUS:
            raise InputError(f"{place}: {name!r} could be several images; give its whole path")
        if labels.setdefault(found, label := label_in(cells, place)) != label:
            raise InputError(f"{place}: {name} is labelled both {labels[found]} and {label}")
        lines[found] = line
    # Beside images that have no row, a few rows that have no image are likely misspelt.
    if absent and len(labels) < len(files) and len(absent) <= len(files):
        name, line = next(iter(absent.items()))
        raise InputError(f"{path}, line {line}: there is no image {name!r} in the folder")
    _require_one_kind(path, labels, lines)
    names = class_columns.names if class_columns else []
    return LabelTable(path, labels, described, list(absent), names)


def _read_rows(
    path: Path, index: "_FileIndex", stated: str | None
) -> tuple[list[str], list[Row], int]:
    """The headings, the rows below them, and the column of file names."""
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(
            f"{path} is past the limit of {_MAX_BYTES >> 20} MiB for a table of labels"
        )
    if path.suffix.lower() in SPREADSHEETS or (text := read_text(path)) is None:
        raise NoLabelsError(f"{path} is not a table in plain text: save it as CSV, in UTF-8")
    if path.suffix.lower() in JSON_SUFFIXES:
        rows = json_rows(path, text)
        _, column = _find_files(path, {"": rows}.__getitem__, [""], index)
        return rows[0][1], rows[1:], column
    delimiter, column = _find_files(path, partial(_rows, path, text), ",;\t| ", index)
    rows = list(_rows(path, text, delimiter))
    names = [_cell(cells, column) for _, cells in rows]

    def is_header(place: int) -> bool:
        cells = rows[place][1]
        heads_files = re.fullmatch(_PLAIN_FILE_HEADING, names[place].lower())
        return len(cells) > 1 and bool(
            heads_files or stated in cells or any(map(means_labels, cells))
        )

    start = next(
        place
        for place, name in enumerate(names)
        if index.find(name) is not None or name.lower().endswith(SUFFIXES)
    )
    # The first image that was found may be far down a table of a larger set.
    while start and _look_alike(names[start - 1], names[start]):
        start -= 1
    # Rows between the headings and the first image that was found are not a title.
    start = max((place + 1 for place in range(start) if is_header(place)), default=start)
    header = rows[start - 1][1] if start else []
    return header, [row for row in rows[start:] if row[1] != header], column


def _look_alike(one: str, other: str) -> bool:
    """As two serial numbers or two hashes do."""
    are_hashes = len(one) == len(other) and re.fullmatch("[0-9a-fA-F-]{16,}", one + other)
    return bool(are_hashes) or re.sub(r"\d+", "0", one) == re.sub(r"\d+", "0", other)


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


class _FileIndex:
    """Finds a file by its path or its name, with or without its suffix, in any case."""

    def __init__(self, files: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(files)}
        self._loose: dict[str, int] = {}
        self._whole: set[str] = set()

    def find(self, text: str) -> int | None:
        if text in self._exact:
            return self._exact[text]
        if not self._loose:
            for name, index in self._exact.items():
                whole, last = (plain := _plain(name)), plain.rpartition("/")[2]
                self._whole |= {whole, whole.rpartition(".")[0]}
                for key in {whole, last, whole.rpartition(".")[0], last.rpartition(".")[0]}:
                    self._loose[key] = _AMBIGUOUS if key in self._loose else index
        # The table may start its paths further up.
        parts = _plain(text).split("/")
        for start in range(len(parts)):
            found = self._loose.get(key := "/".join(parts[start:]))
            # Once folders are dropped, the rest must be a whole path: dog/1.png is not cat/1.png.
            if found is not None and (not start or key in self._whole):
                return found
        return None


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).replace("\\", "/").casefold()


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error


def _find_files(
    path: Path,
    rows_at: Callable[[str], Iterable[Row]],
    delimiters: Sequence[str],
    index: _FileIndex,
    most_rows: int | None = _SAMPLE_ROWS,
) -> tuple[str, int]:
    """The delimiter, and the column that names the most different images.

    Numbered files also match a row number or a label, so a suffix or a heading goes first.
    """
    found: dict[tuple[str, int], list[tuple[int, bool]]] = defaultdict(list)
    headed = set()
    for delimiter in delimiters:
        for _, cells in islice(rows_at(delimiter), most_rows):
            for column, cell in enumerate(cells[:50] if len(cells) > 1 else ()):
                if (file := index.find(cell)) is not None:
                    found[delimiter, column].append((file, "." in cell))
                elif re.fullmatch(_FILE_HEADING, cell.lower()):
                    headed.add((delimiter, column))
        if found and delimiter == "|":
            break
    # The first rows of a larger set's table may name none of these images.
    if most_rows and all(len({file for file, _ in own}) < most_rows / 2 for own in found.values()):
        return _find_files(path, rows_at, delimiters, index, most_rows=None)
    if not found:
        raise NoLabelsError(f"{path} needs a column of the folder's file names, and one of labels")
    ranks = {
        choice: (len({f for f, dot in own if dot}), choice in headed, len({f for f, _ in own}))
        for choice, own in found.items()
    }
    best = max(ranks, key=ranks.__getitem__)
    if any(ranks[other] == ranks[best] and found[other] != found[best] for other in found):
        raise InputError(f"two columns of {path} could name its images: head one of them 'file'")
    return best


def _find_labels(
    path: Path,
    header: list[str],
    rows: list[Row],
    files: int,
    stated: str | None,
    may_lack_labels: bool,
) -> int:
    used = {column for _, cells in rows for column, cell in enumerate(cells) if cell}
    headed = {column for column, name in enumerate(header) if means_labels(name) or name == stated}
    columns = sorted((used | headed) - {files})
    headings = [_cell(header, column) for column in columns]
    if stated is None and len(columns) == 1:
        if not (may_lack_labels and headings[0] and is_never_labels(headings[0])):
            return columns[0]
    elif columns and not any(headings):
        raise InputError(f"{path} has no headings: put the heading 'label' above the column to use")

    def values(place: int) -> list[str]:
        return [_cell(cells, columns[place]) for _, cells in rows]

    place = label_column(str(path), headings, values, stated, f"--labels {path}:COLUMN")
    if place is None:
        raise NoLabelsError(f"{path} has no column of labels: name one (--labels {path}:COLUMN)")
    return columns[place]


def _label(text: str, place: str) -> int | str:
    number = unicodedata.normalize("NFKC", text)
    if _BOXES.fullmatch(boxes := " ".join(number.split())):
        if len(classes := set(boxes.split()[::5])) > 1:
            raise InputError(f"{place}: its boxes are of {len(classes)} classes; give it one label")
        return classes.pop()
    if text.startswith(("[", "{")) and text.endswith(("]", "}")):
        raise InputError(
            f"{place}: {text:.40} is not one label; give each image a name or a number"
        )
    if re.fullmatch(r"[1-9]\d?[.,]000", number):
        raise InputError(f"{place}: is {text} in thousands? Write labels as plain digits")
    if re.fullmatch(r"[1-9]\d?[., ']\d{3}", number):
        return int(re.sub(r"\D", "", number))
    if not re.fullmatch(r"[+-]?\d{1,9}([.,]\d+)?([eE][+-]?0?\d)?", number):
        return " ".join(unicodedata.normalize("NFC", text).split())
    if not (value := float(number.replace(",", "."))).is_integer():
        raise InputError(f"{place}: the label {text} is not a whole number")
    return int(value)


def _require_one_kind(path: Path, labels: dict[int, Label], lines: dict[int, int]) -> None:
    """A stray word among indices would turn them all into names."""
    words = [index for index, label in labels.items() if isinstance(label, str) and len(label) > 1]
    numbers = sum(isinstance(label, int) for label in labels.values())
    if 0 < len(words) < numbers:
        place = f"{path}, line {lines[words[0]]}"
        raise InputError(f"{place}: {labels[words[0]]!r} is not an index, as the other labels are")
