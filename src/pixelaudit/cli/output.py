"""Where results go."""

import json
import shutil
import sys
from collections.abc import Callable
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pixelaudit.api.result import Result

BAD_INPUT, SOME_ERRORS, INTERRUPTED = 2, 3, 130


def new_folder(kind: str) -> Path:
    stem = f"{kind}-{datetime.now():%Y%m%d-%H%M%S}"
    folders = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def show(facts: dict[str, Any], text_at_width: Callable[[int], str], as_json: bool) -> None:
    width = shutil.get_terminal_size((120, 24)).columns
    print(json.dumps(facts) if as_json else text_at_width(width))


def present(result: "Result", as_json: bool) -> int:
    from pixelaudit.report.text import summary_text

    page, summary = result.report(), result.summary()
    for name, reason in result.store.errors(limit=10):
        print(f"error in {name}: {reason}", file=sys.stderr)
    facts = {"run": str(result.folder), "report": str(page), **summary.as_dict()}
    show(facts, lambda width: f"{summary_text(summary, width)}\nReport: {page}", as_json)
    return SOME_ERRORS if summary.errors else 0


def refresh_report(result: "Result") -> None:
    """For figures that are already printed, so a folder that cannot be written to is no error."""
    from pixelaudit.core.errors import InputError

    try:
        print(f"Report: {result.report()}", file=sys.stderr)
    except InputError as error:
        print(error, file=sys.stderr)
