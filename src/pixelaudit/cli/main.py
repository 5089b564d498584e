"""The program: its commands, and how errors end it."""

import io
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from typer import Option

import pixelaudit as pa
from pixelaudit.cli import attack, faults, learn, read, reproduce, study
from pixelaudit.cli.output import (
    BAD_INPUT,
    INTERNAL_ERROR,
    INTERRUPTED,
    READER_LEFT,
    SOME_ERRORS,
    ReaderLeftError,
    say,
)
from pixelaudit.core.errors import InputError, ModelError, one_line
from pixelaudit.core.messages import on_the_command_line

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Find out how easily an image classifier is fooled, and get the images that do it."""
    if version or context.invoked_subcommand is None:
        print(f"pixelaudit {pa.__version__}" if version else context.get_help())
        raise typer.Exit


for command in (
    *(attack.run, attack.map_, faults.faults, attack.demo),
    *(read.report, read.compare, read.export),
    *(study.transfer, study.inspect, study.defend),
    *(learn.train, learn.harden),
):
    app.command(command.__name__.rstrip("_"))(command)
app.add_typer(reproduce.app, name="reproduce")


@on_the_command_line()
def main(arguments: Sequence[str] | None = None) -> int:
    """Status 1 is for a missed gate alone, so nothing may leave here as an exception."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _stopping_on_request():
            return int(app(arguments, prog_name="pixelaudit", standalone_mode=False) or 0)
    except InputError as error:
        return _fail(str(error), BAD_INPUT)
    except ModelError as error:
        return _fail(f"the model failed during the run: {error}", SOME_ERRORS)
    except (typer.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except typer.TyperException as error:
        return _fail(error.format_message(), BAD_INPUT)
    except (ReaderLeftError, SystemExit) as error:
        # Typer and Rich both answer a broken pipe with exit(1).
        if isinstance(error, SystemExit) and not isinstance(error.__context__, BrokenPipeError):
            return _fail(f"the model's code called exit({error.code!r})", SOME_ERRORS)
        # Python would otherwise fail again as it flushes stdout at its end.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return READER_LEFT
    except MemoryError:
        return _fail("there is not enough memory: try a smaller --batch-size or --size", BAD_INPUT)
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            return _fail(f"cannot use {error.filename}: {error.strerror}", BAD_INPUT)
        return _fail(_request_to_report(error), INTERNAL_ERROR)


def _request_to_report(error: Exception) -> str:
    request = f"this is an internal error of pixelaudit ({one_line(error)}). Please report it"
    try:
        with tempfile.NamedTemporaryFile(
            "w",
            encoding="utf-8",
            errors="replace",
            prefix="pixelaudit-",
            suffix=".log",
            delete=False,
        ) as log:
            print(f"pixelaudit {pa.__version__}, Python {sys.version}", file=log)
            traceback.print_exception(error, file=log)
    except OSError:
        return request
    return f"{request}, with the details in {log.name}"


@contextmanager
def _stopping_on_request() -> Iterator[None]:
    """A scheduler's SIGTERM ends a command as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _fail(message: str, status: int) -> int:
    say(f"error: {' '.join(message.splitlines())}")
    return status
