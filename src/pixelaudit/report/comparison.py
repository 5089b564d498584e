"""Two runs side by side."""

from pixelaudit.metrics.comparison import Difference, Paired
from pixelaudit.report.tables import Grid, percent

_HEADINGS = ["Change", "Images", "A", "B", "B less A, in points", "Only A", "Only B", "p"]


def comparison_grid(paired: Paired) -> Grid:
    title = f"Accuracy of B, {paired.b}, against A, {paired.a}"
    return Grid(title, _HEADINGS, list(map(_cells, paired.rows)))


def comparison_notes(paired: Paired) -> list[str]:
    return [
        *paired.notes,
        "Only A: the images that A alone gets right. Intervals are 95%, and p is McNemar's.",
    ]


def _cells(row: Difference) -> list[str]:
    low, high = row.interval
    difference = f"{100 * row.value:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
    return [
        row.change, f"{row.images:,}", percent(row.a), percent(row.b), difference,
        f"{row.only_a:,}", f"{row.only_b:,}", f"{row.p_value:.2g}",
    ]  # fmt: skip
