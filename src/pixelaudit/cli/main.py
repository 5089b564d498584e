"""The program: its commands, and how errors end it."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from typer import Option

import pixelaudit
from pixelaudit.cli import attack, learn, read, reproduce, study
from pixelaudit.cli.output import BAD_INPUT, INTERRUPTED, SOME_ERRORS
from pixelaudit.core.errors import InputError, ModelError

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
    """Find out how easily an image classifier is fooled, and get the proof."""
    if version or context.invoked_subcommand is None:
        print(f"pixelaudit {pixelaudit.__version__}" if version else context.get_help())
        raise typer.Exit


for command in (
    *(attack.run, attack.map_, attack.demo),
    *(read.report, read.compare, read.export),
    *(study.transfer, study.inspect, study.defend),
    *(learn.train, learn.harden),
):
    app.command(command.__name__.rstrip("_"))(command)
app.add_typer(reproduce.app, name="reproduce")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with _stopping_on_request():
            return int(app(arguments, prog_name="pixelaudit", standalone_mode=False) or 0)
    except InputError as error:
        return _fail(str(error), BAD_INPUT)
    except ModelError as error:
        return _fail(f"the model failed during the run: {error}", SOME_ERRORS)
    except typer.Abort:
        return INTERRUPTED
    except typer.TyperException as error:
        return _fail(error.format_message(), BAD_INPUT)


@contextmanager
def _stopping_on_request() -> Iterator[None]:
    """A scheduler's SIGTERM ends a command as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _fail(message: str, status: int) -> int:
    print(f"error: {' '.join(message.splitlines())}", file=sys.stderr)
    return status
