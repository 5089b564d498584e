"""The summary as short tables."""

from pixelaudit.core.text import counted
from pixelaudit.metrics.summary import Summary
from pixelaudit.report.classes import recall_table
from pixelaudit.report.tables import Grid, as_text
from pixelaudit.report.wording import accuracy_rows, alerts, cautions, effort, typical_change


def summary_text(summary: Summary, width: int = 100) -> str:
    info = summary.info
    accuracy = [[change, str(rate)] for change, rate in accuracy_rows(summary)]
    headings = ["Attack", "Fooled, of those attacked", "Mean queries", "Median norm"]
    attacks = [
        [a.attack.text, str(a.success), effort(a), typical_change(a)] for a in summary.attacks
    ]
    shown = 4 if any(a.attack.threat_model.limit is None for a in summary.attacks) else 3

    recall = recall_table(summary)
    took = " so far (partial)" if info.is_partial else f" in {info.seconds:.1f} s"
    parts: list[Grid | str] = [
        f"{info.model}: {counted(summary.images, 'image')}{took}, {info.evaluator} evaluator",
        *alerts(summary),
        Grid("", ["Change", "Accuracy"], accuracy),
        *filter(None, [recall, recall and recall.note]),
        Grid("", headings[:shown], [row[:shown] for row in attacks]),
    ]
    if summary.errors:
        failed = counted(summary.errors, "image")
        parts.append(f"There were errors on {failed}, and an error never counts as robust.")
    return as_text([*parts, *summary.notes, *cautions(summary)], width)
