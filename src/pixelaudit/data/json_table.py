"""A table of labels in JSON Lines or JSON, as rows of text."""

import json
from pathlib import Path
from typing import Any

from pixelaudit.core.errors import InputError

JSON_SUFFIXES = (".jsonl", ".json")

Row = tuple[int, list[str]]  # the line's number, and its cells


def json_rows(path: Path, text: str) -> list[Row]:
    """The headings first. In a JSON file, an entry's number stands for its line."""
    if path.suffix.lower() == ".jsonl":
        lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
        records = {number: _parsed(path, line, number) for number, line in lines if line.strip()}
    elif isinstance(content := _parsed(path, text, 1), dict):
        pairs = enumerate(content.items(), 1)
        records = {number: {"file": file, "label": label} for number, (file, label) in pairs}
    else:
        records = dict(enumerate(content if isinstance(content, list) else [content], 1))
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, line {number}: give an object with a file's name and a label"
            )
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [(number, [_cell(one.get(key)) for key in keys]) for number, one in records.items()]
    return [(0, [key.strip() for key in keys]), *rows]


def _parsed(path: Path, text: str, first_line: int) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise InputError(f"{path} gives {key!r} two different values")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{path}, line {line}: this is not JSON ({error.msg})") from error


def _cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _cell(value[0])
    if isinstance(value, bool):
        return str(int(value))
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)
