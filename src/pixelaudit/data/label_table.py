"""A CSV or TSV of file names and labels, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from pixelaudit.core.errors import InputError

_MAX_BYTES = 512 * 2**20
_LABEL_HEADINGS = ("label", "class", "target", "category", "y", "wnid", "synset")
_SAMPLE_ROWS = 200
_AMBIGUOUS = -1

Row = tuple[int, list[str]]  # the line's number, and its cells


def read_label_table(
    path: Path, files: Sequence[str], suffixes: Sequence[str]
) -> dict[int, int | str]:
    """The label of each of `files` that the table lists, by its index."""
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(
            f"{path} is past the limit of {_MAX_BYTES >> 20} MiB for a table of labels"
        )
    decoded = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if decoded is None or path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is not text: save it as CSV, in UTF-8")
    text, index = str(decoded), _FileIndex(files)
    delimiter, column = _find_files(path, text, index)
    rows = _rows(path, text, delimiter)

    def file_in(cells: list[str]) -> str:
        return cells[column] if column < len(cells) else ""

    start = next(
        place
        for place, (_, cells) in enumerate(rows)
        if index.find(file_in(cells)) is not None
        or file_in(cells).lower().endswith(tuple(suffixes))
    )
    header, rows = rows[start - 1][1] if start else [], rows[start:]
    label_column = _find_labels(path, header, rows, column)
    labels: dict[int, int | str] = {}
    for line, cells in rows:
        if cells == header:
            continue
        name, place = file_in(cells), f"{path}, line {line}"
        if (found := index.find(name)) is None:
            raise InputError(f"{place}: there is no image {name!r} in the folder")
        if found == _AMBIGUOUS:
            raise InputError(f"{place}: {name!r} could be several images; give its whole path")
        if label_column >= len(cells) or not cells[label_column]:
            raise InputError(f"{place}: {name} has no label")
        if labels.setdefault(found, label := _label(cells[label_column])) != label:
            raise InputError(f"{place}: {name} is labelled both {labels[found]} and {label}")
    return labels


class _FileIndex:
    """Finds a file by its path or its name, with or without its suffix, in any case."""

    def __init__(self, files: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(files)}
        self._loose: dict[str, int] = {}

    def find(self, text: str) -> int | None:
        if text in self._exact:
            return self._exact[text]
        if not self._loose:
            for name, index in self._exact.items():
                whole, last = (plain := _plain(name)), plain.rpartition("/")[2]
                for key in {whole, last, whole.rpartition(".")[0], last.rpartition(".")[0]}:
                    self._loose[key] = _AMBIGUOUS if key in self._loose else index
        # The table may start its paths further up.
        parts = _plain(text).split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((self._loose[key] for key in endings if key in self._loose), None)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").casefold()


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
    """The delimiter and the column that name the most different images."""
    named: dict[tuple[str, int], set[int]] = {}
    for delimiter in ",;\t| ":
        for _, cells in _rows(path, text[: 2**17], delimiter, _SAMPLE_ROWS):
            for column, cell in enumerate(cells[:50] if len(cells) > 1 else ()):
                if (found := index.find(cell)) is not None:
                    named.setdefault((delimiter, column), set()).add(found)
        if named and delimiter == "|":
            break
    if not named:
        raise InputError(f"{path} needs a column of the folder's file names, and one of labels")
    return max(named, key=lambda choice: len(named[choice]))


def _find_labels(path: Path, header: list[str], rows: list[Row], files: int) -> int:
    used = {column for _, cells in rows for column, cell in enumerate(cells) if cell} - {files}
    if len(used) == 1:
        return used.pop()
    if not used:
        raise InputError(f"{path} has no column of labels")
    for word in _LABEL_HEADINGS:
        for pattern in (f"{word}s?", f"(true.?)?{word}.?(id|idx|index|name)?"):
            fitting = [c for c, name in enumerate(header) if re.fullmatch(pattern, name.lower())]
            if len(fitting) == 1 and fitting[0] in used:
                return fitting[0]
    found = (
        f"the columns {', '.join(filter(None, header))}" if len(header) > 2 else "several columns"
    )
    raise InputError(f"{path} has {found}: put the heading 'label' above the one to use")


def _label(text: str) -> int | str:
    whole = re.fullmatch(r"([+-]?[0-9]{1,9})([.,]0{1,2})?", text)
    return int(whole[1]) if whole else text
