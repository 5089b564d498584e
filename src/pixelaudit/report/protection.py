"""Defences and detectors as one table for each attack, for the terminal and the page."""

from collections.abc import Sequence
from itertools import groupby

from pixelaudit.metrics.protection import Measure
from pixelaudit.metrics.rates import Rate
from pixelaudit.report.tables import Grid, as_text, number, percent, with_interval

_HEADINGS = (
    *("Defence or detector", "Robust accuracy", "Fresh attack succeeds", "Clean points lost"),
    *("Stored examples stopped", "False alarms", "ROC AUC", "Added ms"),
)
_NONE = Rate(0, 0)


def protection_grids(rows: Sequence[Measure]) -> list[Grid]:
    return [
        Grid(f"Defences against {attack}", _HEADINGS, list(map(_cells, own)))
        for attack, own in groupby(rows, key=lambda row: row.attack)
    ]


def _cells(row: Measure) -> list[str]:
    return [
        row.name,
        with_interval(row.fresh_accuracy or _NONE),
        with_interval(row.fresh_success or _NONE),
        number(None if row.accuracy_lost is None else 100 * row.accuracy_lost, "z.1f"),
        with_interval(row.undone or row.detected or _NONE),
        percent(row.false_positives or _NONE),
        number(row.auc, ".3f"),
        number(None if row.added_seconds is None else 1000 * row.added_seconds, ".2f"),
    ]


def protection_notes(rows: Sequence[Measure], notes: Sequence[str]) -> list[str]:
    first = rows[0]
    sizes = (first.fresh_accuracy or _NONE).total, (first.clean_accuracy or _NONE).total
    return [
        *notes,
        "Judge by robust accuracy: the share of the same {:,} images that is still right after a "
        "fresh attack, which knows the defence. Its success is among the images that each defence "
        "gets right when clean, so it cannot rank them. The stored examples were made without the "
        "defence. Where there is no fresh attack, one that knows the detector may well pass it. "
        "Clean figures are from {:,} images. Intervals are 95%.".format(*sizes),
    ]


def protection_text(rows: Sequence[Measure], notes: Sequence[str], width: int = 120) -> str:
    return as_text([*protection_grids(rows), *protection_notes(rows, notes)], width)
