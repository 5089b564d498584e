"""A hardened model, and its figures before and after."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pixelaudit.api.result import Result
from pixelaudit.metrics.rates import Rate
from pixelaudit.models import Model
from pixelaudit.report.tables import Grid, as_text
from pixelaudit.studies.compare.result import Comparison


@dataclass(frozen=True, repr=False)
class Hardened:
    model: Model
    weights: Path
    accuracy: tuple[Rate, Rate]  # on all the test images, before and after
    before: Result
    after: Result
    comparison: Comparison

    @property
    def success(self) -> list[Rate]:
        """The attack's, before and after."""
        return [result.summary().attacks[0].success for result in (self.before, self.after)]

    def as_dict(self) -> dict[str, Any]:
        sides = zip((self.before, self.after), self.accuracy, self.success, strict=True)
        before, after = (
            {"run": str(run.folder), "clean_accuracy": clean.as_dict(), "success": won.as_dict()}
            for run, clean, won in sides
        )
        figures = {"before": before, "after": after, "comparison": self.comparison.as_dict()}
        return {"weights": str(self.weights), **figures}

    def text(self, width: int = 100) -> str:
        rows = [
            ["Clean accuracy", *map(str, self.accuracy)],
            [f"Fooled by {self.after.store.attacks[0].text}", *map(str, self.success)],
        ]
        table = Grid("On images that hardening did not see", ["", "Before", "After"], rows)
        places = f"Weights: {self.weights}\nAudits: {self.after.folder.parent}"
        return f"{as_text([table], width)}\n\n{self.comparison.text(width)}\n{places}"

    def __repr__(self) -> str:
        return self.text()
