"""Two runs side by side."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from scipy.special import ndtri

from pixelaudit.metrics.rates import Rate, sign_test
from pixelaudit.report.tables import Grid, Printable, percent
from pixelaudit.store import RunReader

EXTRA = "comparisons"
_HEADINGS = ["Change", "Images", "A", "B", "B less A, in points", "Only A", "Only B", "p"]
_LEGEND = "Only A: the images that A alone gets right. Intervals are 95%, and p is McNemar's."


@dataclass(frozen=True)
class Difference:
    """In accuracy within one threat model, B less A, over the images that have a result in both."""

    change: str  # "none", or the threat model
    images: int
    both: int  # right in both runs
    only_a: int
    only_b: int

    @property
    def a(self) -> Rate:
        return Rate(self.both + self.only_a, self.images)

    @property
    def b(self) -> Rate:
        return Rate(self.both + self.only_b, self.images)

    @property
    def value(self) -> float:
        return (self.only_b - self.only_a) / self.images

    @property
    def interval(self) -> tuple[float, float]:
        """Bonett and Price's 95% interval for paired proportions."""
        count = self.images + 2
        gained, lost = (self.only_b + 1) / count, (self.only_a + 1) / count
        reach = float(ndtri(0.975)) * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
        return max(gained - lost - reach, -1), min(gained - lost + reach, 1)

    @property
    def p_value(self) -> float:
        """McNemar's exact test, two-sided."""
        return sign_test(self.only_a, self.only_b)

    def as_dict(self) -> dict[str, Any]:
        figures = {"difference": self.value, "interval": self.interval, "p_value": self.p_value}
        return asdict(self) | {"a": self.a.as_dict(), "b": self.b.as_dict()} | figures


@dataclass(frozen=True, repr=False)
class Comparison(Printable):
    """`rows` has clean accuracy, and then each threat model that both runs searched."""

    a: str  # each run's folder name and model
    b: str
    rows: list[Difference]
    notes: list[str]
    a_folder_digest: str = ""  # tells runs of one name apart

    def as_dict(self) -> dict[str, Any]:
        rows = [row.as_dict() for row in self.rows]
        return {"a": self.a, "b": self.b, "rows": rows, "notes": self.notes}

    def parts(self) -> list[Grid | str]:
        title = f"Accuracy of B, {self.b}, against A, {self.a}"
        return [Grid(title, _HEADINGS, list(map(_cells, self.rows))), *self.notes, _LEGEND]


def stored_comparisons(run: RunReader) -> list[Comparison]:
    def revive(stored: dict[str, Any]) -> Comparison:
        return replace(Comparison(**stored), rows=[Difference(**row) for row in stored["rows"]])

    return run.extra(EXTRA, lambda stored: list(map(revive, stored))) or []


def _cells(row: Difference) -> list[str]:
    low, high = row.interval
    difference = f"{100 * row.value:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
    return [
        row.change, f"{row.images:,}", percent(row.a), percent(row.b), difference,
        f"{row.only_a:,}", f"{row.only_b:,}", f"{row.p_value:.2g}",
    ]  # fmt: skip
