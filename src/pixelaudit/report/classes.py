"""The table of recall by class, for the terminal and the page."""

from pixelaudit.metrics.recall import Recall
from pixelaudit.metrics.summary import Summary
from pixelaudit.report.tables import Grid, with_interval

_MOST_CLASSES = 10
_UNDECIDED = (
    "A figure with + counts as missed the images that no search decided, as when one was fooled "
    "about another label first."
)


def recall_table(summary: Summary) -> Grid | None:
    """Two classes get every threat model. More get the headline ones, the weakest first."""
    info, clean = summary.info, summary.recall[None]
    if len(summary.recall) < 2 or (len(clean) < 2 and not info.is_multi_label) or not clean:
        return None
    if not info.is_multi_label and all(recall.rate.total == 1 for recall in clean.values()):
        return None  # it would only list the images
    if info.classes == 2 and not info.is_multi_label:
        names = (
            f"Sensitivity: recall of {info.class_name(1)}",
            f"Specificity: recall of {info.class_name(0)}",
        )
        rows = [
            [str(threat or "none"), _cell(table[1]), _cell(table[0])]
            for threat, table in summary.recall.items()
        ]
        return _grid("", ["Change", *names], rows)
    threats = [None, *(summary.headline or list(summary.recall)[-1:])]
    # By the interval's upper end, so that one image of one does not lead.
    weakest = sorted(clean, key=lambda label: summary.recall[threats[1]][label].rate.interval[1])
    rows = [
        [info.class_name(label), f"{clean[label].rate.total:,}"]
        + [_cell(summary.recall[threat][label]) for threat in threats]
        for label in weakest[:_MOST_CLASSES]
    ]
    title = (
        "Recall by class"
        if len(rows) == len(clean)
        else f"Recall of the {len(rows)} weakest classes"
    )
    return _grid(title, ["Class", "Images", *(str(t or "Clean") for t in threats)], rows)


def _cell(recall: Recall) -> str:
    return with_interval(recall.rate) + (" +" if recall.undecided else "")


def _grid(title: str, headings: list[str], rows: list[list[str]]) -> Grid:
    is_open = any(cell.endswith(" +") for row in rows for cell in row[1:])
    return Grid(title, headings, rows, _UNDECIDED if is_open else "")
