"""The summary as two short tables."""

from itertools import groupby

from pixelaudit.core.text import counted
from pixelaudit.core.threat import ThreatModel
from pixelaudit.metrics.accuracy import change_in_words
from pixelaudit.metrics.rates import Rate
from pixelaudit.metrics.summary import Summary
from pixelaudit.report.tables import Grid, as_text
from pixelaudit.report.wording import cautions, effort, typical_change

_MOST_BUDGETS = 8


def accuracy_rows(summary: Summary, is_thinned: bool = True) -> list[tuple[str, Rate]]:
    """Clean accuracy, then each budget's, and last those of targeted attacks."""
    rows = [("none", summary.clean_accuracy)]
    for target, curve in [(None, summary.accuracy), *summary.targeted.items()]:
        budgets = _thinned(list(curve)) if is_thinned else curve
        rows += [(change_in_words(budget, target), curve[budget]) for budget in budgets]
    return rows


def _thinned(curves: list[ThreatModel]) -> list[ThreatModel]:
    """A long curve keeps both of its ends."""
    kept = []
    for _, group in groupby(curves, key=lambda budget: budget.norm):
        budgets = list(group)
        last = len(budgets) - 1
        steps = {round(step * last / (_MOST_BUDGETS - 1)) for step in range(_MOST_BUDGETS)}
        kept += [budgets[step] for step in sorted(steps)]
    return kept


def summary_text(summary: Summary, width: int = 100) -> str:
    info = summary.info
    accuracy = [[change, str(rate)] for change, rate in accuracy_rows(summary)]
    headings = ["Attack", "Fooled, of those attacked", "Mean queries", "Median change"]
    attacks = [
        [a.attack.text, str(a.success), effort(a), typical_change(a)] for a in summary.attacks
    ]
    shown = 4 if any(a.attack.threat_model.limit is None for a in summary.attacks) else 3

    took = " so far (partial)" if info.is_partial else f" in {info.seconds:.1f} s"
    parts: list[Grid | str] = [
        f"{info.model}: {counted(summary.images, 'image')}{took}, {info.evaluator} evaluator",
        Grid("", ["Change", "Accuracy"], accuracy),
        Grid("", headings[:shown], [row[:shown] for row in attacks]),
    ]
    return as_text([*parts, *summary.notes, *cautions(summary)], width)
