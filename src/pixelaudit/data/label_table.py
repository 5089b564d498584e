"""A CSV or TSV of file names and labels, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from pixelaudit.core.errors import InputError

_MAX_BYTES = 512 * 2**20
_LABEL_HEADINGS = ("label", "class", "target", "category", "y", "wnid", "synset")
_FILE_HEADING = r"id|(file|image|img|path|name).*"
_SAMPLE_ROWS = 200
_AMBIGUOUS = -1
_MISSING = re.compile(r"|NaN|nan|N/?A|n/a|NULL|#[A-Z/0]+[!?]?")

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
    # Rows between the headings and the first image that was found are not a title.
    above = (
        p + 1 for p in range(start) if label_heading(rows[p][1]) is not None and len(rows[p][1]) > 1
    )
    start = max(above, default=start)
    header, rows = rows[start - 1][1] if start else [], rows[start:]
    label_column = _find_labels(path, header, rows, column)
    labels: dict[int, int | str] = {}
    lines: dict[int, int] = {}
    for line, cells in rows:
        if cells == header:
            continue
        name, place = file_in(cells), f"{path}, line {line}"
        if (found := index.find(name)) is None:
            raise InputError(f"{place}: there is no image {name!r} in the folder")
        if found == _AMBIGUOUS:
            raise InputError(f"{place}: {name!r} could be several images; give its whole path")
        if label_column >= len(cells) or _MISSING.fullmatch(cells[label_column]):
            raise InputError(f"{place}: {name} has no label")
        if labels.setdefault(found, label := _label(cells[label_column], place)) != label:
            raise InputError(f"{place}: {name} is labelled both {labels[found]} and {label}")
        lines[found] = line
    _require_one_kind(path, labels, lines)
    return labels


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
        raise InputError(f"{path} needs a column of the folder's file names, and one of labels")
    ranks = {
        choice: (len({f for f, dot in own if dot}), choice in headed, len({f for f, _ in own}))
        for choice, own in found.items()
    }
    best = max(ranks, key=ranks.__getitem__)
    if any(ranks[other] == ranks[best] and found[other] != found[best] for other in found):
        raise InputError(f"two columns of {path} could name its images: head one of them 'file'")
    return best


def label_heading(headings: Sequence[str]) -> int | None:
    """The place of the one heading that most plainly means labels."""
    for word in _LABEL_HEADINGS:
        for pattern in (f"{word}s?", f"(true.?)?{word}.?(id|idx|index|name)?"):
            fitting = [c for c, name in enumerate(headings) if re.fullmatch(pattern, name.lower())]
            if len(fitting) == 1:
                return fitting[0]
    return None


def _find_labels(path: Path, header: list[str], rows: list[Row], files: int) -> int:
    if (headed := label_heading(header)) not in (None, files):
        return headed or 0
    used = {column for _, cells in rows for column, cell in enumerate(cells) if cell} - {files}
    if len(used) == 1:
        return used.pop()
    if not used:
        raise InputError(f"{path} has no column of labels")
    found = (
        f"the columns {', '.join(filter(None, header))}" if len(header) > 2 else "several columns"
    )
    raise InputError(f"{path} has {found}: put the heading 'label' above the one to use")


def _label(text: str, place: str) -> int | str:
    number = unicodedata.normalize("NFKC", text)
    if re.fullmatch(r"[1-9]\d?[.,]000", number):
        raise InputError(f"{place}: is {text} in thousands? Write labels as plain digits")
    if re.fullmatch(r"[1-9]\d?[., ']\d{3}", number):
        return int(re.sub(r"\D", "", number))
    if not re.fullmatch(r"[+-]?\d{1,9}([.,]\d+)?([eE][+-]?0?\d)?", number):
        return text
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
