"""Names as they appear in notes and errors."""

import os
from collections.abc import Sequence

_LISTED = 3


def printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(map(printable, names[:_LISTED])) + more


def left_out_notes(files: Sequence[str]) -> list[str]:
    if not files:
        return []
    count = "1 other file was" if len(files) == 1 else f"{len(files):,} other files were"
    return [f"{count} left out: {some(files)}."]
