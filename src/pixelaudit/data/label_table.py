"""A CSV or TSV of file names and labels, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from charset_normalizer import from_bytes

from pixelaudit.core.errors import InputError
from pixelaudit.data.columns import is_never_labels, label_column, means_labels
from pixelaudit.data.files import SUFFIXES

NOT_DELIMITED = (".jsonl", ".json", ".xlsx", ".xls", ".ods")
_MAX_BYTES = 512 * 2**20
_FILE_HEADING = r"id|(file|image|img|path|name).*"
_PLAIN_FILE_HEADING = r"(file|image|img)?[ _-]?(name|path|id)|file|image|img"
_SAMPLE_ROWS = 200
_AMBIGUOUS = -1
_MISSING = re.compile(r"|NaN|nan|N/?A|n/a|NULL|#[A-Z/0]+[!?]?")

Row = tuple[int, list[str]]  # the line's number, and its cells


class NoLabelsError(InputError):
    """The file does not pair the folder's images with anything that could be a label."""


@dataclass(frozen=True)
class LabelTable:
    path: Path
    labels: dict[int, int | str]  # by the image's index
    column: str  # as a note names it


def read_label_table(
    path: Path, files: Sequence[str], stated: str | None = None, *, may_lack_labels: bool = False
) -> LabelTable:
    """The labels of those `files` that the table lists, from the `stated` column if there is one.

    A lone column beside the files is the labels, unless the table `may_lack_labels` and the
    column's heading rules that out.
    """
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(
            f"{path} is past the limit of {_MAX_BYTES >> 20} MiB for a table of labels"
        )
    decoded = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if decoded is None or path.suffix.lower() in NOT_DELIMITED:
        raise NoLabelsError(f"{path} is not a table in plain text: save it as CSV, in UTF-8")
    text, index = str(decoded), _FileIndex(files)
    delimiter, column = _find_files(path, text, index)
    rows = _rows(path, text, delimiter)

    def file_in(cells: list[str]) -> str:
        return _cell(cells, column)

    def is_header(cells: list[str]) -> bool:
        heads_files = re.fullmatch(_PLAIN_FILE_HEADING, file_in(cells).lower())
        return len(cells) > 1 and bool(
            heads_files or stated in cells or any(map(means_labels, cells))
        )

    start = next(
        place
        for place, (_, cells) in enumerate(rows)
        if index.find(file_in(cells)) is not None or file_in(cells).lower().endswith(SUFFIXES)
    )
    # Rows between the headings and the first image that was found are not a title.
    start = max((place + 1 for place in range(start) if is_header(rows[place][1])), default=start)
    header = rows[start - 1][1] if start else []
    rows = [row for row in rows[start:] if row[1] != header]
    chosen = _find_labels(path, header, rows, column, stated, may_lack_labels)
    labels: dict[int, int | str] = {}
    lines: dict[int, int] = {}
    for line, cells in rows:
        name, place = file_in(cells), f"{path}, line {line}"
        if (found := index.find(name)) is None:
            raise InputError(f"{place}: there is no image {name!r} in the folder")
        if found == _AMBIGUOUS:
            raise InputError(f"{place}: {name!r} could be several images; give its whole path")
        if _MISSING.fullmatch(_cell(cells, chosen)):
            raise InputError(f"{place}: {name} has no label")
        if chosen == len(header) - 1 and _cell(cells, chosen + 1).isdecimal():
            raise InputError(f"{place}: {name} has a second number after its label; give it one")
        if labels.setdefault(found, label := _label(cells[chosen], place)) != label:
            raise InputError(f"{place}: {name} is labelled both {labels[found]} and {label}")
        lines[found] = line
    _require_one_kind(path, labels, lines)
    heading = _cell(header, chosen)
    described = f"the column {heading!r}" if heading else f"column {chosen + 1}"
    return LabelTable(path, labels, described)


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


def _rows(path: Path, text: str, delimiter: str, limit: int | None = None) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append((reader.line_num, stripped))
            if len(rows) == limit:
                break
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error
    return rows


def _find_files(path: Path, text: str, index: _FileIndex) -> tuple[str, int]:
    """The delimiter, and the column that names the most different images.

    Numbered files also match a row number or a label, so a suffix or a heading goes first.
    """
    found: dict[tuple[str, int], list[tuple[int, bool]]] = defaultdict(list)
    headed = set()
    for delimiter in ",;\t| ":
        for _, cells in _rows(path, text[: 2**17], delimiter, _SAMPLE_ROWS):
            for column, cell in enumerate(cells[:50] if len(cells) > 1 else ()):
                if (file := index.find(cell)) is not None:
                    found[delimiter, column].append((file, "." in cell))
                elif re.fullmatch(_FILE_HEADING, cell.lower()):
                    headed.add((delimiter, column))
        if found and delimiter == "|":
            break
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
    if re.fullmatch(r"[1-9]\d?[.,]000", number):
        raise InputError(f"{place}: is {text} in thousands? Write labels as plain digits")
    if re.fullmatch(r"[1-9]\d?[., ']\d{3}", number):
        return int(re.sub(r"\D", "", number))
    if not re.fullmatch(r"[+-]?\d{1,9}([.,]\d+)?([eE][+-]?0?\d)?", number):
        return " ".join(unicodedata.normalize("NFC", text).split())
    if not (value := float(number.replace(",", "."))).is_integer():
        raise InputError(f"{place}: the label {text} is not a whole number")
    return int(value)


def _require_one_kind(path: Path, labels: dict[int, int | str], lines: dict[int, int]) -> None:
    """A stray word among indices would turn them all into names."""
    words = [index for index, label in labels.items() if isinstance(label, str) and len(label) > 1]
    numbers = sum(isinstance(label, int) for label in labels.values())
    if 0 < len(words) < numbers:
        place = f"{path}, line {lines[words[0]]}"
        raise InputError(f"{place}: {labels[words[0]]!r} is not an index, as the other labels are")
