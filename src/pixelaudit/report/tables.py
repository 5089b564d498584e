"""Tables of text that the terminal and the page both show."""

import io
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from pixelaudit.core.text import escaped
from pixelaudit.metrics.rates import Rate

DASH = "-"
# A line under the headings, in ASCII: a log may be in any encoding.
_RULED = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)


class Grid(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


class Printable:
    """A result that prints as tables and notes."""

    text_width: ClassVar[int] = 100

    def parts(self) -> Sequence[Grid | str]:
        raise NotImplementedError

    def text(self, width: int | None = None) -> str:
        return as_text(self.parts(), width or self.text_width)

    def __repr__(self) -> str:
        return self.text()


def number(value: float | None, form: str) -> str:
    return DASH if value is None else format(value, form)


def percent(rate: Rate) -> str:
    return number(rate.value, ".1%")


def with_interval(rate: Rate) -> str:
    low, high = rate.interval
    return f"{percent(rate)} ({100 * low:.0f} to {100 * high:.0f})" if rate.total else DASH


def plain_console(**options: object) -> Console:
    """Users' names are text, never markup."""
    return Console(markup=False, emoji=False, highlight=False, **options)  # type: ignore[arg-type]


def as_text(parts: Sequence[Grid | str], width: int) -> str:
    """Each table has a blank line on both sides."""
    page = io.StringIO()
    console = plain_console(file=page, width=width, force_jupyter=False, color_system=None)
    for before, part in zip([None, *parts], parts, strict=False):
        if before is not None and (isinstance(part, Grid) or isinstance(before, Grid)):
            console.print()
        if isinstance(part, str):
            console.print(escaped(part))
            continue
        table = Table(box=_RULED, show_edge=False, pad_edge=False)
        for heading in part.headings:
            table.add_column(escaped(heading), overflow="fold")
        for row in part.rows:
            table.add_row(*map(escaped, row))
        if part.title:
            console.print(escaped(part.title))
        console.print(table)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())
