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

    @property
    def certified(self) -> list[Rate]:
        """Certified accuracy before and after, for a model behind masking."""
        bounds = (list(result.summary().certified.values()) for result in (self.before, self.after))
        return [rates[-1] for rates in bounds if rates]

    def as_dict(self) -> dict[str, Any]:
        sides = zip((self.before, self.after), self.accuracy, self.success, strict=True)
        before, after = (
            {"run": str(run.folder), "clean_accuracy": clean.as_dict(), "success": won.as_dict()}
            for run, clean, won in sides
        )
        for side, rate in zip((before, after), self.certified, strict=False):
            side["certified_accuracy"] = rate.as_dict()
        figures = {"before": before, "after": after, "comparison": self.comparison.as_dict()}
        return {"weights": str(self.weights), **figures}

    def text(self, width: int = 100) -> str:
        rows, attack = [["Clean accuracy", *map(str, self.accuracy)]], self.after.store.attacks[0]
        if attack.is_search:
            rows.append([f"Fooled by {attack.text}", *map(str, self.success)])
        if self.certified:
            rows.append([f"Certified within {attack.threat_model}", *map(str, self.certified)])
        table = Grid("On images that hardening did not see", ["", "Before", "After"], rows)
        places = f"Weights: {self.weights}\nAudits: {self.after.folder.parent}"
        return f"{as_text([table], width)}\n\n{self.comparison.text(width)}\n{places}"

    def __repr__(self) -> str:
        return self.text()
