"""`compare`: the paired difference of two runs."""

import os
from dataclasses import asdict, dataclass
from typing import Any

from pixelaudit.api.result import Result, as_result
from pixelaudit.metrics.comparison import COMPARISONS, Paired, pair_up, stored_comparisons
from pixelaudit.report.comparison import comparison_grid, comparison_notes
from pixelaudit.report.tables import as_text


@dataclass(frozen=True, repr=False)
class Comparison(Paired):
    """`rows` has clean accuracy, and then each budget that both runs searched."""

    def as_dict(self) -> dict[str, Any]:
        rows = [row.as_dict() for row in self.rows]
        return {"a": self.a, "b": self.b, "rows": rows, "notes": self.notes}

    def text(self, width: int = 100) -> str:
        return as_text([comparison_grid(self), *comparison_notes(self)], width)

    def __repr__(self) -> str:
        return self.text()


def compare(a: Result | str | os.PathLike[str], b: Result | str | os.PathLike[str]) -> Comparison:
    """Accuracy in run `b` less that in run `a`, on the images that they share. `b` keeps it."""
    with as_result(a).store.snapshot() as first, as_result(b).store.snapshot() as second:
        paired = pair_up(first, second)
        kept = [other for other in stored_comparisons(second) if not _is_outdated(other, paired)]
    problems = second.save_extra(COMPARISONS, list(map(asdict, [*kept, paired])))
    return Comparison(paired.a, paired.b, paired.rows, [*paired.notes, *problems])


def _is_outdated(old: Paired, new: Paired) -> bool:
    return old.a == new.a and (old.a_folder_digest == new.a_folder_digest or old.rows == new.rows)
