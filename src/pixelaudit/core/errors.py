"""Errors that users can act on."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from numbers import Integral
from typing import Any, get_args

from pixelaudit.core.messages import condensed, for_the_caller

# What reading a missing or malformed JSON file into records can raise.
MALFORMED = OSError, ValueError, TypeError, KeyError, AttributeError


class _WordedError(Exception):
    def __str__(self) -> str:
        return for_the_caller(super().__str__())


class InputError(_WordedError, ValueError):
    """A model, data source or setting cannot be used. The message says why, in one line."""


class ModelError(_WordedError, RuntimeError):
    """A model that passed its start-up check failed later."""


class UnreadableError(_WordedError):
    """One image cannot be read; the others may still be."""


def one_line(error: BaseException, limit: int = 900) -> str:
    """Describe someone else's exception briefly enough to sit inside our own message."""
    kind = "" if isinstance(error, ModelError) else f"{type(error).__name__}: "
    return condensed(f"{kind}{error}", limit)


@contextmanager
def as_input_error(problem: str, *kinds: type[Exception], advice: str = "") -> Iterator[None]:
    """Report a library's errors as `problem (its own words): advice`. Ours pass as they are."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        message = f"{problem} ({one_line(error)})"
        raise InputError(f"{message}: {advice}" if advice else message) from error


def require_whole(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def require_choice(name: str, value: Any, choices: Any) -> None:
    """`choices` is a `Literal` type."""
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}")


def require_extra(extra: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise InputError(
            f"this needs {' and '.join(missing)}: in pixelaudit's folder, run "
            f"pip install '.[{extra}]'"
        )
