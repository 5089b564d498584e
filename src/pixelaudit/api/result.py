"""A run, as users meet it."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pixelaudit.core.errors import InputError
from pixelaudit.core.outcome import Outcome
from pixelaudit.core.scratch import Scratch
from pixelaudit.metrics.gate import Threshold
from pixelaudit.metrics.summary import Summary, summarise
from pixelaudit.report.text import summary_text
from pixelaudit.store import AttackRecord, RunInfo, RunReader, queries

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from pixelaudit.models import Model

REPORT = "report.html"


class Result:
    """Everything here is read from the run's folder. Printing it gives the summary table."""

    def __init__(
        self,
        folder: Path,
        scratch: Scratch | None = None,
        model: "Model | None" = None,
    ) -> None:
        self.store = RunReader(folder)
        self.model = model  # known only to the result that `audit` returns
        self._scratch = scratch  # deleted along with this object

    @property
    def folder(self) -> Path:
        return self.store.folder

    @property
    def info(self) -> RunInfo:
        """The model, the data, the seed, and which evaluator was used and why."""
        return self.store.info

    @property
    def attacks(self) -> list[AttackRecord]:
        return self.store.attacks

    @property
    def report_path(self) -> Path:
        """Where `report` writes by default."""
        return self.folder / REPORT

    @cached_property
    def outcomes(self) -> list[Outcome]:
        """For each attack, in input order. This loads every example; `to_frame` loads none."""
        return list(self.store.outcomes())

    def outcomes_of(self, attack: str) -> Iterator[Outcome]:
        """Those of the attack with this text form. Each example is loaded as it is reached."""
        return self.store.outcomes(attack)

    def errors(self, limit: int = 10) -> list[tuple[str, str]]:
        """The names of the first images that ended in an error, each with the reason."""
        return self.store.errors(limit)

    def summary(self) -> Summary:
        return summarise(self.store)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each outcome."""
        return queries.outcome_frame(self.store)

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the HTML report, by default as `report.html` in the run's folder."""
        from pixelaudit.studies.page import write_with_studies

        target = self.folder if path is None else Path(path).expanduser()
        target = target / REPORT if target.is_dir() else target
        with self.store.snapshot() as run:
            write_with_studies(run, target)
        return target

    def figures(self) -> "dict[str, Figure]":
        """The report's plots by name, as Matplotlib figures."""
        from pixelaudit.report.plots import plots_of

        with self.store.snapshot() as run:
            return {name: plot.figure for name, plot in plots_of(run, summarise(run)).items()}

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the rows of `to_frame` as a .csv, .parquet or .json file."""
        from pixelaudit.report.export import export

        return export(self.to_frame, Path(path).expanduser(), overwrite)

    def shortfalls(self, *thresholds: str | float) -> list[str]:
        """A sentence for each threshold that robust accuracy misses; none if all are met.

        `0.4` or `"40%"` is for the lowest accuracy in the run. `"pixels=1:40%"`,
        `"linf=2/255:40%"` and `"l2=0.5:40%"` are for one threat model, and `"clean:95%"` is for
        none. `"linf=4/255,class=defect:85%"` is for the recall of one class, and `file=jpeg` leaves
        out all but those files. A partial run misses them all.
        """
        parsed = list(map(Threshold.parse, thresholds))
        with self.store.snapshot() as run:
            return list(filter(None, (threshold.shortfall(run) for threshold in parsed)))

    def __repr__(self) -> str:
        return summary_text(self.summary())

    def _repr_html_(self) -> str:
        from pixelaudit.report.html import summary_html

        return summary_html(self.summary())


Run = Result | str | os.PathLike[str]


def open_run(folder: str | os.PathLike[str]) -> Result:
    """The result of an earlier run."""
    return Result(Path(folder).expanduser())


def as_result(run: Run) -> Result:
    if not isinstance(run, Result | str | os.PathLike):
        raise InputError(f"a run is a result or the path of its folder, not {run!r:.60}")
    return run if isinstance(run, Result) else open_run(run)
