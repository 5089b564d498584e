"""The summary as a short table."""

import io

from rich import box
from rich.console import Console
from rich.table import Table

from pixelaudit.analysis.summary import Summary
from pixelaudit.report.wording import CAUTION, counted, effort

_MOST_BUDGETS = 8


def plain_console(**options: object) -> Console:
    """Users' names are text, never markup."""
    return Console(markup=False, emoji=False, highlight=False, **options)  # type: ignore[arg-type]


def summary_text(summary: Summary, width: int = 100) -> str:
    info = summary.info
    accuracy = Table("Change", "Accuracy", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    accuracy.add_row("none", str(summary.clean_accuracy))
    budgets = list(summary.accuracy_by_pixels)
    # A long curve is thinned, keeping both ends; the report has all of it.
    last = len(budgets) - 1
    for step in sorted({round(i * last / (_MOST_BUDGETS - 1)) for i in range(_MOST_BUDGETS)}):
        accuracy.add_row(
            counted(budgets[step], "pixel"), str(summary.accuracy_by_pixels[budgets[step]])
        )

    attacks = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Attack", "Fooled, of those attacked", "Mean queries"):
        attacks.add_column(heading, overflow="fold")
    for attack in summary.attacks:
        attacks.add_row(attack.attack.text, str(attack.success), effort(attack))

    page = io.StringIO()
    console = plain_console(file=page, width=width, force_jupyter=False, color_system=None)
    took = "" if info.seconds is None else f" in {info.seconds:.1f} s"
    console.print(
        f"{info.model}: {counted(summary.images, 'image')}{took}, {info.evaluator} evaluator"
    )
    for table in (accuracy, attacks):
        console.print()
        console.print(table)
    console.print()
    for note in [*summary.notes, CAUTION]:
        console.print(note)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())
