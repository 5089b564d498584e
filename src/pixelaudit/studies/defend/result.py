"""What detectors and defences achieve against each attack, as a table for each."""

from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

from pixelaudit.metrics.rates import Rate
from pixelaudit.report.tables import Grid, Printable, number, percent, with_interval
from pixelaudit.store import RunReader

if TYPE_CHECKING:
    import pandas as pd

    from pixelaudit.defences import Detector

EXTRA = "defences"
_HEADINGS = (
    *("Defence or detector", "Robust accuracy", "Fresh attack succeeds", "Clean points lost"),
    *("Stored examples stopped", "False alarms", "ROC AUC", "Added ms"),
)
_NONE = Rate(0, 0)
_LEGEND = (
    "Judge by robust accuracy: the share of the same {:,} images that is still right after a "
    "fresh attack, which knows the defence. Its success is among the images that each defence "
    "gets right when clean, so it cannot rank them. The stored examples were made without the "
    "defence. Where there is no fresh attack, one that knows the detector may well pass it. "
    "Clean figures are from {:,} images. Intervals are 95%."
)


@dataclass(frozen=True)
class Measure:
    """One row of the table. What does not apply to its kind is None."""

    attack: str
    kind: str  # "none", "defence" or "detector"
    name: str
    # Of the images that are right, and not flagged, when clean: fooled by a search that knows it.
    fresh_success: Rate | None = None
    fresh_accuracy: Rate | None = None  # right after that search, of all its images
    clean_accuracy: Rate | None = None
    accuracy_lost: float | None = None  # against no defence, on the same images
    undone: Rate | None = None  # stored examples that get their label back
    added_seconds: float | None = None  # for each image
    auc: float | None = None
    detected: Rate | None = None  # stored examples
    false_positives: Rate | None = None
    threshold: float | None = None  # fitted on all the clean images


@dataclass(frozen=True, repr=False)
class DefenceEvaluation(Printable):
    """A row for each attack and each defence or detector. Printing it gives the table."""

    rows: list[Measure]
    notes: list[str]
    detectors: "dict[str, Detector]"  # each fitted on all the clean images, ready for new ones
    text_width = 120

    def as_dict(self) -> dict[str, Any]:
        return {"rows": list(map(Rate.spell_out, self.rows)), "notes": self.notes}

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(map(Rate.flatten, self.rows))

    def parts(self) -> list[Grid | str]:
        grids = [
            Grid(f"Defences against {attack}", _HEADINGS, list(map(_cells, own)))
            for attack, own in groupby(self.rows, key=lambda row: row.attack)
        ]
        first = self.rows[0]
        sizes = (first.fresh_accuracy or _NONE).total, (first.clean_accuracy or _NONE).total
        return [*grids, *self.notes, _LEGEND.format(*sizes)]


Protection = DefenceEvaluation  # its earlier public name


def stored_evaluation(run: RunReader) -> DefenceEvaluation:
    def revive(stored: Any) -> DefenceEvaluation:
        rows = [Measure(**Rate.revive(row)) for row in stored["rows"]]
        return DefenceEvaluation(rows, list(stored["notes"]), {})

    return run.extra(EXTRA, revive) or DefenceEvaluation([], [], {})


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
