"""Where results go."""

import json
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import pixelaudit as pa
from pixelaudit.core.errors import InputError
from pixelaudit.core.text import escaped, escaped_lines

BELOW_THRESHOLD, BAD_INPUT, SOME_ERRORS, INTERNAL_ERROR = 1, 2, 3, 4
INTERRUPTED, READER_LEFT = 130, 141


class ReaderLeftError(Exception):
    """Stdout was closed, as by `head`. Typer would end a broken pipe with status 1."""


def say(line: str) -> None:
    """A line on stderr, which may hold any name of the user's."""
    print(escaped(line), file=sys.stderr)


def new_folder(kind: str) -> Path:
    stem = f"{kind}-{datetime.now():%Y%m%d-%H%M%S}"
    folders = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def show(facts: dict[str, Any], text_at_width: Callable[[int], str], as_json: bool) -> None:
    width = shutil.get_terminal_size((120, 24)).columns
    text = json.dumps(facts) if as_json else escaped_lines(text_at_width(width))
    try:
        print(text, flush=True)
    except BrokenPipeError:
        raise ReaderLeftError from None
    except OSError as error:
        raise InputError(f"cannot write the result to stdout ({error.strerror})") from error


def present_run(
    job: "Callable[[], pa.Result]", folder: Path, as_json: bool, thresholds: Sequence[str]
) -> int:
    """Does a job that writes a run in `folder`. If it is stopped, what is done is shown."""
    try:
        with redirect_stdout(sys.stderr):  # what the user's model prints must not spoil the JSON
            result = job()
    except KeyboardInterrupt:
        with suppress(InputError):  # it was stopped before there was a run
            print_summary(pa.open_run(folder), as_json)
            say(f"Stopped. The same command with --out {folder} goes on.")
        return INTERRUPTED
    return present(result, as_json, thresholds)


def present(result: "pa.Result", as_json: bool, thresholds: Sequence[str] = ()) -> int:
    """Writes the report, prints the summary, and returns the exit status."""
    try:
        result.report()
    except InputError:  # on a full disk or a read-only one, the figures can still be had
        if (status := print_summary(result, as_json, thresholds)) or thresholds:
            say(f"The report could not be written in {result.folder}.")
            return status
        raise
    return print_summary(result, as_json, thresholds)


def print_summary(result: "pa.Result", as_json: bool, thresholds: Sequence[str] = ()) -> int:
    from pixelaudit.report.text import summary_text

    page, summary = result.report_path, result.summary()
    for name, reason in result.errors():
        say(f"error in {name}: {reason}")
    shortfalls = result.shortfalls(*thresholds)
    facts = {"run": str(result.folder), "report": str(page), **summary.as_dict()}
    facts |= {"shortfalls": shortfalls} if thresholds else {}
    show(facts, lambda width: f"{summary_text(summary, width)}\nReport: {page}", as_json)
    for shortfall in shortfalls:
        say(f"failed: {shortfall}")
    return BELOW_THRESHOLD if shortfalls else SOME_ERRORS if summary.errors else 0


def refresh_report(result: "pa.Result") -> None:
    """For figures that are already printed, so a folder that cannot be written to is no error."""
    try:
        say(f"Report: {result.report()}")
    except InputError as error:
        say(str(error))
