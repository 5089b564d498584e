"""Class names from a file, in the forms that models are published with, or from `a,b,c`."""

import ast
import csv
import json
import os
import re
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, as_input_error
from pixelaudit.core.impostors import require_no_impostor
from pixelaudit.core.text_files import read_text

_WORDNET_ID = re.compile(r"n\d{8}")
_NUMBER = re.compile(r"\d+([.,]0+)?")
_NUMBERED = (r"(\d+)(?:\s*[:=)-]\s*|\.?\s+)(\S.*)", r"(.*?[^\s:=])(?:\s*[:=]\s*|\s+)(\d+)")
_HEADING = re.compile(
    r"((class|label|category|display)(e?s)?[ _-]?)?(names?|ids?|index|idx|number|wnid|synset)?",
    re.I,
)
_BACKGROUND = re.compile(r"_*background_*|dummy|\?\?\?", re.I)
_FORMS = "give one name on each line, in the model's order"

Entry = list[str]  # what a file says of one class: its names, and maybe its number


def read_classes(source: str) -> Classes:
    path = Path(os.path.expanduser(source))  # noqa: PTH111  # a name may start with ~
    if not os.path.exists(path):  # noqa: PTH110  # a list of names may be too long for a path
        if "," not in source:
            raise InputError(f"{source} does not exist: give a file of class names, or a,b,c")
        names = tuple(filter(None, map(str.strip, source.split(","))))
        return Classes(len(names), names)
    with as_input_error(f"cannot read class names from {path}", OSError):
        require_no_impostor(path)
        text = read_text(path)
    if text is None or "\0" in text:
        raise InputError(f"{path} is not plain text: {_FORMS}")
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()
    is_literal = text.startswith(("[", "{")) or path.suffix.lower() == ".json"
    with as_input_error(f"cannot read class names from {path}", csv.Error):
        entries = _in_literal(path, text) if is_literal else _in_lines(path, text)
    if len(entries) < 2:
        raise InputError(f"{path} does not name two or more classes: {_FORMS}")
    return _classes_of(_in_order(path, entries))


def without_background(classes: Classes) -> Classes:
    """TensorFlow's lists start with a class that only some of its models have."""
    if classes.names and _BACKGROUND.fullmatch(classes.names[0]):
        return Classes(classes.count - 1, classes.names[1:], classes.aliases[1:])
    return classes


def _in_literal(path: Path, text: str) -> list[Entry]:
    """JSON, or a list or dict as Python prints it."""
    problem = f"{path} is not a list or a mapping of class names"
    with as_input_error(problem, ValueError, SyntaxError, TypeError, RecursionError, advice=_FORMS):
        content = json.loads(text) if path.suffix.lower() == ".json" else ast.literal_eval(text)
    if isinstance(content, dict):  # a transformers configuration, or the like
        lists = [
            content[key] for key in ("id2label", "labels", "classes", "names") if key in content
        ]
        content = next((one for one in lists if isinstance(one, dict | list)), content)
    if not isinstance(content, dict | list):
        raise InputError(f"{problem}: {_FORMS}")
    items = content.items() if isinstance(content, dict) else content
    return [_scalars(item) for item in items]


def _scalars(item: Any) -> Entry:
    item = list(item.values()) if isinstance(item, dict) else item
    if isinstance(item, list | tuple):
        return [cell for part in item for cell in _scalars(part)]
    return [str(item).strip()]


def _in_lines(path: Path, text: str) -> list[Entry]:
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line.strip(",; \t") and not re.match("# |sep=.$|```", line)]
    if len(lines) == 1:
        delimiter = next((mark for mark in "\t;,|" if mark in lines[0]), " ")
        return [[cell] for cell in _cells(lines[0], delimiter) if cell]
    for delimiter in "\t;,|":
        rows = [_cells(line, delimiter) for line in lines]
        if (table := _below_heading(rows)) and _is_table(table):
            return table
    # A spreadsheet quotes a name that has a comma, and may pad it with empty cells.
    lines = [line.rstrip(",; \t") for line in lines]
    lines = [_cells(line, "\t")[0] if re.fullmatch('".*"', line) else line for line in lines]
    lines = [cells[0] for cells in _below_heading([[line] for line in lines])]
    if all(_WORDNET_ID.match(line) for line in lines[1:]):
        return [[line] if not _WORDNET_ID.match(line) else _with_id(line) for line in lines]
    for pattern in _NUMBERED:
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        if len(matches) == len(lines) and _are_numbered([list(m.groups()) for m in matches]):
            # The whole line stays as an alias: Teachable Machine's users name folders by it.
            return [[*match.groups(), match[0]] for match in matches]
    _require_one_form(path, lines)
    return [[line] for line in lines]


def _require_one_form(path: Path, lines: list[str]) -> None:
    """A stray line among numbered ones would otherwise make the numbers a part of each name."""
    odd = [line for line in lines if not re.match(r"\d+[\s,;:]|n\d{8}", line)]
    is_keyed = any(re.match(r"0[\s,;:]|n\d{8}", line) for line in lines)
    if is_keyed and 0 < len(odd) < len(lines) / 2:
        raise InputError(f"{path} numbers most of its classes, but not {odd[0]!r:.60}: {_FORMS}")


def _cells(line: str, delimiter: str) -> Entry:
    [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in cells]


def _with_id(line: str) -> Entry:
    return [line[:9], line[9:].lstrip(":, \t")]


def _below_heading(rows: list[Entry]) -> list[Entry]:
    """A title may stand above a table's headings, and a class may be called like one."""
    for place, cells in enumerate(rows[:5]):
        words = [cell for cell in cells if cell]
        is_heading = any(map(_HEADING.fullmatch, words)) and not any(map(_is_key, words))
        if is_heading and (len(cells) > 1 or (place == 0 and len(rows) > 2)):
            return rows[place + 1 :]
    return rows


def _is_key(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _WORDNET_ID.fullmatch(cell))


def _is_table(rows: list[Entry]) -> bool:
    """Commas also part the synonyms in a name, so a table needs a column of numbers or ids."""
    columns = list(zip(*rows, strict=False))
    return len(columns) > 1 and any(all(map(_is_key, column)) for column in columns)


def _are_numbered(entries: list[Entry]) -> bool:
    """Unlike `20 mph`, `50 mph`, or `Grade 1`, `Grade 2`."""
    numbers, names = sorted(zip(*entries, strict=True), key=lambda c: not all(map(_is_key, c)))
    return min(map(int, numbers)) <= 1 and len(set(names)) > 0.9 * len(names)


def _in_order(path: Path, entries: list[Entry]) -> list[Entry]:
    """By their numbers if they have any, and without those."""
    columns = list(zip(*entries, strict=False))
    numbered = [
        place for place, column in enumerate(columns) if all(map(_NUMBER.fullmatch, column))
    ]
    if len(numbered) == len(columns) == 1:
        return entries  # the numbers are the names
    numberings = {
        place: [int(re.split("[.,]", cell)[0]) for cell in columns[place]] for place in numbered
    }
    complete = {place: numbers for place, numbers in numberings.items() if _count_up(numbers)}
    if numberings and not complete:
        raise InputError(
            f"the numbers in {path} do not count its {len(entries)} classes once each, "
            f"from 0 or from 1: {_FORMS}"
        )
    orders = {tuple(sorted(range(len(entries)), key=n.__getitem__)) for n in complete.values()}
    if len(orders) > 1:
        raise InputError(f"two columns of {path} number its classes differently: {_FORMS}")
    # Where names are numbers too, as in {"0": "10", "1": "20"}, only the numbering is dropped.
    dropped = numbered if len(numbered) < len(columns) else list(complete)[:1]
    names = [
        [c for place, c in enumerate(entry) if c and place not in dropped] for entry in entries
    ]
    if not all(names):
        raise InputError(f"class {names.index([]) + 1} of those in {path} has no name: {_FORMS}")
    return [names[place] for place in next(iter(orders), range(len(names)))]


def _count_up(numbers: Sequence[int]) -> bool:
    first = min(numbers)
    return first <= 1 and sorted(numbers) == list(range(first, first + len(numbers)))


def _classes_of(entries: list[Entry]) -> Classes:
    names, aliases = [], []
    for entry in entries:
        words = [cell for cell in entry if not _WORDNET_ID.fullmatch(cell)] or entry
        synonyms = [synonym.strip() for synonym in words[0].split(", ")]
        names.append(synonyms[0] if len(words) < len(entry) else words[0])
        aliases.append((*entry, *synonyms))
    if len(names) in (1000, 1001):  # ImageNet's labels are often WordNet ids
        from pixelaudit.models.imagenet import published_classes

        known = published_classes(names[-1000:]).aliases[::-1]
        aliases = [(*own, *more) for own, more in zip_longest(aliases[::-1], known, fillvalue=())][
            ::-1
        ]
    return Classes(len(names), tuple(names), tuple(aliases))
