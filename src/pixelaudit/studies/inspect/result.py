"""Findings and pixel statistics as a result, and as text."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pixelaudit.core.files import filling
from pixelaudit.core.text import counted
from pixelaudit.data.pairs import Levels
from pixelaudit.report.tables import Grid, Printable, number
from pixelaudit.store import RunReader
from pixelaudit.studies.inspect.diagnosis import Finding
from pixelaudit.studies.inspect.statistics import SIDES, PixelStatistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EXTRA = "inspections"
_SIZES = {"l0": "Pixels changed", "l2": "L2", "linf": "L-inf", "psnr": "PSNR, dB", "ssim": "SSIM"}
_EXTREMES = {
    "Min": "min",
    "Mean min": "mean_min",
    "Gap to black": "mean_gap_to_black",
    "Max": "max",
    "Mean max": "mean_max",
    "Gap to white": "mean_gap_to_white",
}


@dataclass(frozen=True, repr=False)
class Inspection(Printable):
    """Printing it gives the findings and the statistics."""

    findings: list[Finding]
    statistics: PixelStatistics
    largest: tuple[str, Levels, Levels]  # the pair with the largest perturbation in L2
    notes: Sequence[str] = ()  # on how the images were read

    def as_dict(self) -> dict[str, Any]:
        findings = [asdict(finding) for finding in self.findings]
        return {
            "findings": findings,
            "statistics": self.statistics.as_dict(),
            "notes": list(self.notes),
        }

    def figure(self) -> "Figure":
        from pixelaudit.studies.inspect.plots import draw

        return draw(self.statistics, *self.largest)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `pixels.png` and `pixels.json` into a new or empty folder, and return the first."""
        with filling(folder) as path:
            (path / "pixels.json").write_text(json.dumps(self.as_dict()), encoding="utf-8")
            self.figure().savefig(path / "pixels.png", dpi=100)
        return path / "pixels.png"

    def parts(self) -> list[Grid | str]:
        return inspection_parts(self.as_dict())


def stored_inspections(run: RunReader) -> dict[str, Any]:
    """By what was inspected."""
    return run.extra(EXTRA, dict) or {}


def inspection_parts(found: Mapping[str, Any], title: str = "") -> list[Grid | str]:
    """Of an inspection's `as_dict`."""
    facts, findings = found["statistics"], found["findings"]
    sizes = [
        [name, *(number(v, ",.6g") for v in facts[key].values())] for key, name in _SIZES.items()
    ]
    sizes += [
        [f"Zeros, {side}", *(number(v, ",.6g") for v in facts[side]["zeros"].values())]
        for side in SIDES
    ]
    extremes = [
        [channel, side, *(f"{facts[side][key][index]:.4g}" for key in _EXTREMES.values())]
        for index, channel in enumerate(facts["channels"])
        for side in SIDES
    ]
    total = sum(facts["direction"].values())
    moves = ", ".join(f"{count / total:.1%} {way}" for way, count in facts["direction"].items())
    parts: list[Grid | str] = [
        f"{title}{counted(facts['images'], 'pair')}, in the {facts['space']} space.",
        *found.get("notes", ()),
        Grid("", ["For each image", "Min", "Median", "Mean", "Max"], sizes),
        Grid("", ["Channel", "Images", *_EXTREMES], extremes),
        f"Values: {moves}.",
        *(
            "{}: {:.2%} of the values before, and {:.2%} after.".format(
                colour.capitalize(), *(facts[side][f"{colour}_values"] / total for side in SIDES)
            )
            for colour in ("black", "white")
        ),
        f"This space allows an L-inf of {facts['largest_linf']:.6g}; an attack that clips to 0..1 "
        f"in it reaches {facts['largest_linf_if_clipped_to_0_1']:.6g}.",
        "",
    ]
    for finding in findings:
        parts += [
            "{code}: {message} See {}.".format(", ".join(finding["examples"][:3]), **finding),
            f"  Fix: {finding['fix']}",
        ]
    return [*parts, *([] if findings else ["No findings: the examples look sound."])]
