"""Progress on stderr: a live bar in a terminal, and a line now and then in a log."""

import time
from datetime import timedelta
from importlib.util import find_spec
from types import TracebackType

from rich.progress import BarColumn, Progress, TextColumn

from pixelaudit.core.text import escaped_lines
from pixelaudit.report.tables import plain_console

_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    def __init__(self, total: int, enabled: bool, done_before: int = 0, what: str = "done") -> None:
        self._total, self._advanced, self._done_before = total, 0, done_before
        self._what, self._last_text = what, ""
        self._console = plain_console(stderr=True, quiet=not enabled, soft_wrap=True)
        # In Jupyter, Rich needs ipywidgets to redraw a bar.
        can_redraw = (
            find_spec("ipywidgets") if self._console.is_jupyter else self._console.is_terminal
        )
        self._live = enabled and bool(can_redraw)
        self._bar = Progress(
            BarColumn(24),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("starting", total=total)
        self._started = self._last_line = time.monotonic()

    def say(self, text: str) -> None:
        self._console.print(escaped_lines(text))

    def __enter__(self) -> "ProgressDisplay":
        self._started = self._last_line = time.monotonic()
        if self._live:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._live:
            self._bar.stop()

    def advance(self, finished: int, remark: str = "") -> None:
        """For work whose parts take about equally long."""
        self._advanced += finished
        done = self._done_before + self._advanced
        pace = (time.monotonic() - self._started) / max(self._advanced, 1)
        self.update(done, remark=remark, left=pace * (self._total - done))

    def update(
        self, finished: int, under_way: float = 0, remark: str = "", left: float | None = None
    ) -> None:
        """`under_way` adds up the running searches, each as the share of its budget spent.

        `left` is the seconds that remain.
        """
        now, done = time.monotonic(), finished + under_way
        text = f"{finished:,}/{self._total:,} {self._what}"
        text += f", {remark}" if remark else ""
        if left is not None and finished < self._total:
            text += f", about {timedelta(seconds=round(left))} remaining"
        self._bar.update(self._task, completed=done, description=text)
        is_last = finished == self._total and text != self._last_text
        if (is_last or now - self._last_line >= _SECONDS_BETWEEN_LINES) and not self._live:
            self.say(text)
            self._last_line, self._last_text = now, text
