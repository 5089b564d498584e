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
    *("Defence or detector", "Robust accuracy", "Certified", "Fresh attack succeeds"),
    *("Clean points lost", "Stored examples stopped", "False alarms", "ROC AUC", "Added ms"),
)
_NONE = Rate(0, 0)
_LEGEND = (
    "Judge by robust accuracy: the share of the same {:,} images that is still right after a "
    "fresh attack, which knows the defence. Its success is among the images that each defence "
    "gets right when clean, so it cannot rank them. The stored examples were made without the "
    "defence. Where there is no fresh attack, one that knows the detector may well pass it. "
    "Clean figures are from {:,} images; those of masking are from the attacked ones. Intervals "
    "are 95%."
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
    certified: Rate | None = None  # proved to stay right, or for a detector right or flagged


@dataclass(frozen=True, repr=False)
class DefenceEvaluation(Printable):
    """A row for each attack and each defence or detector. Printing it gives the table."""

    rows: list[Measure]
    notes: list[str]
    detectors: "dict[str, Detector]"  # each fitted on all the clean images, ready for new ones
    text_width = 120

    def as_dict(self) -> dict[str, Any]:
        return {
            "rows": list(map(Rate.spell_out, self.rows)),
            "notes": self.notes,
            "advice": self.advice,
        }

    @property
    def advice(self) -> list[str]:
        """A sentence for each attack, which names the best choice."""
        groups = groupby(self.rows, key=lambda row: row.attack)
        return [_advice(attack, list(own)) for attack, own in groups]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(map(Rate.flatten, self.rows))

    def parts(self) -> list[Grid | str]:
        grids: list[Grid | str] = []
        for attack, group in groupby(self.rows, key=lambda row: row.attack):
            own = list(group)
            table = [list(_HEADINGS), *map(_cells, own)]
            if not any(row.certified for row in own):
                for cells in table:
                    del cells[_HEADINGS.index("Certified")]
            grids += [Grid(f"Defences against {attack}", table[0], table[1:]), _advice(attack, own)]
        first = self.rows[0]
        sizes = (first.fresh_accuracy or _NONE).total, (first.clean_accuracy or _NONE).total
        return [*grids, *self.notes, _LEGEND.format(*sizes)]


Protection = DefenceEvaluation  # its earlier public name


def stored_evaluation(run: RunReader) -> DefenceEvaluation:
    def revive(stored: Any) -> DefenceEvaluation:
        rows = [Measure(**Rate.revive(row)) for row in stored["rows"]]
        return DefenceEvaluation(rows, list(stored["notes"]), {})

    return run.extra(EXTRA, revive) or DefenceEvaluation([], [], {})


def _advice(attack: str, rows: list[Measure]) -> str:
    """Of rows that tie, a guarantee decides, and then the first: that is no defence at all."""

    def share(rate: Rate | None) -> float:
        return (rate or _NONE).value or 0

    best = max(rows, key=lambda row: (share(row.fresh_accuracy), share(row.certified)))
    kept = percent(best.fresh_accuracy or _NONE)
    if best.kind == "none":
        text = f"Against {attack}, the best choice is to add nothing: the model keeps {kept}"
    else:
        text = f"Against {attack}, the best choice is {best.name}, which keeps {kept}"
        text += f" where {rows[0].name} keeps {percent(rows[0].fresh_accuracy or _NONE)}"
    if best.certified:
        return f"{text}, and is certified for {percent(best.certified)}."
    proved = [row for row in rows if row.kind == "defence" and row.certified]
    if surest := max(proved, key=lambda row: share(row.certified), default=None):
        floor = percent(surest.certified or _NONE)
        return f"{text}; a better attack may lower that, but not {surest.name} below {floor}."
    return f"{text}."


def _cells(row: Measure) -> list[str]:
    return [
        row.name,
        with_interval(row.fresh_accuracy or _NONE),
        percent(row.certified or _NONE),
        with_interval(row.fresh_success or _NONE),
        number(None if row.accuracy_lost is None else 100 * row.accuracy_lost, "z.1f"),
        with_interval(row.undone or row.detected or _NONE),
        percent(row.false_positives or _NONE),
        number(row.auc, ".3f"),
        number(None if row.added_seconds is None else 1000 * row.added_seconds, ".2f"),
    ]
