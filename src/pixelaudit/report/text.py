"""The summary as two short tables."""

from itertools import groupby

from pixelaudit.analysis.summary import Summary
from pixelaudit.core.budget import Budget
from pixelaudit.report.tables import Grid, as_text
from pixelaudit.report.wording import CAUTION, counted, effort, typical_change

_MOST_BUDGETS = 8


def main_budgets(summary: Summary) -> list[Budget]:
    """A long curve is thinned, keeping both ends."""
    kept = []
    for _, group in groupby(summary.accuracy, key=lambda budget: budget.norm):
        budgets = list(group)
        last = len(budgets) - 1
        steps = {round(step * last / (_MOST_BUDGETS - 1)) for step in range(_MOST_BUDGETS)}
        kept += [budgets[step] for step in sorted(steps)]
    return kept


def summary_text(summary: Summary, width: int = 100) -> str:
    info = summary.info
    accuracy = [["none", str(summary.clean_accuracy)]]
    accuracy += [[str(budget), str(summary.accuracy[budget])] for budget in main_budgets(summary)]
    headings = ["Attack", "Fooled, of those attacked", "Mean queries", "Median change"]
    attacks = [
        [a.attack.text, str(a.success), effort(a), typical_change(a)] for a in summary.attacks
    ]
    shown = 4 if any(a.attack.budget.limit is None for a in summary.attacks) else 3

    took = " so far (partial)" if info.is_partial else f" in {info.seconds:.1f} s"
    parts: list[Grid | str] = [
        f"{info.model}: {counted(summary.images, 'image')}{took}, {info.evaluator} evaluator",
        Grid("", ["Change", "Accuracy"], accuracy),
        Grid("", headings[:shown], [row[:shown] for row in attacks]),
    ]
    return as_text([*parts, *summary.notes, CAUTION], width)
