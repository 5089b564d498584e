"""Fits an error's text to its reader.

Messages are written with the command's flags. A Python caller reads them as arguments.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_COMMAND = ContextVar("is_command", default=False)
_SWITCHES = ("trust", "allow-chance", "bgr", "force")
# A word after a flag is its value only if it is plainly not prose.
_VALUES = (
    r"\d+(?:[.,]\d+)*|[A-Z]{2,}[A-Z,:]*|\S+:[A-Z]+|logits|labels|sigmoids|probabilities"
    r"|multi-label|nchw|nhwc|local|unit|dense"
)
_FLAG = re.compile(rf"(?<![^\s(])--([a-z]+(?:-[a-z]+)*)(?: ({_VALUES})(?![\w-]))?")
_ARGUMENT_AFTER_FLAG = re.compile(r"(--[a-z-]+(?: [\w-]+)?) \(\w+=\w*\)")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_DUMP = re.compile(r"\{['\"].{200,}\}")


@contextmanager
def on_the_command_line() -> Iterator[None]:
    token = _IS_COMMAND.set(True)
    try:
        yield
    finally:
        _IS_COMMAND.reset(token)


def for_the_caller(message: str) -> str:
    message = _ARGUMENT_AFTER_FLAG.sub(r"\1", message)
    return message if _IS_COMMAND.get() else _FLAG.sub(_as_argument, message)


def _as_argument(flag: re.Match[str]) -> str:
    name, value = flag[1].replace("-", "_"), flag[2] or ""
    if flag[1] in _SWITCHES:
        return f"{name}=True {value}".rstrip()
    if "," in value:
        return f"{name}=({value.replace(',', ', ')})"
    return f"{name}={value}" if not value or value[0].isdecimal() else f'{name}="{value}"'


def condensed(text: str, limit: int) -> str:
    """One line with both ends of a library's error, since the cause may be at either."""
    text = " ".join(_COLOURS.sub("", text).split())
    if len(text) > limit:
        text = _DUMP.sub("{...}", text)
    if len(text) <= limit:
        return text
    start, end = text[: limit // 2].rpartition(" ")[0], text[-limit // 2 :].partition(" ")[2]
    return f"{start or text[: limit // 2]} ... {end}".rstrip()
