"""`inspect`: what an attack did to the pixels, and whether it was set up soundly."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pixelaudit.api.result import Result, as_result
from pixelaudit.attacks import PGD
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.core.files import filling
from pixelaudit.core.spaces import PIXEL, Space, normalised_space, space_named
from pixelaudit.core.threat import ThreatModel, threat_model
from pixelaudit.data.pairs import Levels, Pairs, in_colour, open_pairs
from pixelaudit.metrics.diagnosis import Finding, diagnose
from pixelaudit.metrics.pixels import Change, PixelStatistics, in_parallel
from pixelaudit.metrics.symptoms import Symptoms, symptoms_of
from pixelaudit.report.inspection import INSPECTIONS, inspection_parts, stored_inspections
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.report.tables import as_text
from pixelaudit.store import RunReader

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Inspection:
    """Printing it gives the findings and the statistics."""

    findings: list[Finding]
    statistics: PixelStatistics
    largest: tuple[str, Levels, Levels]  # the pair with the largest change in L2
    notes: Sequence[str] = ()  # on how the images were read

    def as_dict(self) -> dict[str, Any]:
        findings = [asdict(finding) for finding in self.findings]
        return {
            "findings": findings,
            "statistics": self.statistics.as_dict(),
            "notes": list(self.notes),
        }

    def figure(self) -> "Figure":
        from pixelaudit.report.pixel_plots import draw

        return draw(self.statistics, *self.largest)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `pixels.png` and `pixels.json` into a new or empty folder, and return the first."""
        with filling(folder) as path:
            (path / "pixels.json").write_text(json.dumps(self.as_dict()), encoding="utf-8")
            self.figure().savefig(path / "pixels.png", dpi=100)
        return path / "pixels.png"

    def text(self, width: int = 100) -> str:
        return as_text(inspection_parts(self.as_dict()), width)

    def __repr__(self) -> str:
        return self.text()


def inspect(
    clean: Any,
    perturbed: Any,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    pixels: int | None = None,
    space: str | None = None,
    mean: Any = None,
    std: Any = None,
    show_in: str | None = None,
    bits: int | None = None,
    window: tuple[float, float] | str | None = None,
    progress: bool = False,
) -> Inspection:
    """Check adversarial examples from any tool against their clean images. No model is needed.

    Each side is a folder, an image, an array, or an `.npy` or `.npz` file. `space` is that of
    float arrays: pixel, unit, caffe, tf or imagenet; `mean` and `std` give any other. `eps`, on the
    0..1 scale, or `pixels` is the budget that the attack should have kept. Statistics are in
    `show_in`, or else in the floats' stated space.
    """
    budget = _stated_budget(eps, norm, pixels)
    stated = None if space is None else space_named(space)
    if mean is not None or std is not None:
        if stated:
            raise InputError("give the space by its name or by mean and std, and not both")
        stated = normalised_space(0 if mean is None else mean, 1 if std is None else std)
    shown = space_named(show_in or stated or PIXEL)
    pairs = open_pairs(clean, perturbed, stated, bits=bits, window=window)
    return _examine(pairs, budget, shown, progress)


def inspect_run(
    run: Result | str | os.PathLike[str],
    attack: str | None = None,
    *,
    show_in: str = "pixel",
    progress: bool = False,
) -> Inspection:
    """The same for the examples of a run, or of one of its attacks. Its report gets the tables."""
    store = as_result(run).store
    texts = [record.text for record in store.attacks]
    chosen = texts if attack is None else store.attacks_called(attack)
    if not chosen:
        raise InputError(f"the run has no attack {attack}; it has {', '.join(texts)}")
    found = _examine(_stored_pairs(store, chosen), None, space_named(show_in), progress)
    name = "All examples" if attack is None else ", ".join(chosen)
    store.save_extra(INSPECTIONS, stored_inspections(store) | {name: found.as_dict()})
    return found


def _stored_pairs(store: RunReader, attacks: list[str]) -> Pairs:
    query = "SELECT clean_path, path FROM examples JOIN attacks a ON a.id = attack WHERE text = ?"
    paths = [row for attack in attacks for row in store.rows(query, attack)]
    if not paths:
        raise InputError(f"{store.folder} holds no examples of {', '.join(attacks)}")
    return Pairs(
        [path for _, path in paths],
        lambda index: (store.picture(paths[index][0]), store.picture(paths[index][1])),
    )


def _stated_budget(eps: Any, norm: Any, pixels: int | None) -> ThreatModel | None:
    if pixels is not None and eps is not None:
        raise InputError("give one budget: eps or pixels")
    if eps is None:
        return None if pixels is None else threat_model("pixels", require_whole("pixels", pixels))
    try:
        attack = PGD(eps=eps, norm=norm)  # the same checks of the unit as in a run
    except InputError as error:
        raise InputError(str(error).removeprefix("pgd: ")) from None
    return threat_model(attack.norm, attack.eps)


def _examine(pairs: Pairs, budget: ThreatModel | None, shown: Space, progress: bool) -> Inspection:
    def finite(index: int) -> tuple[Levels, Levels, bool]:
        clean, perturbed = pairs.read(index)
        if clean.dtype != np.uint8 and not np.isfinite(clean).all():
            raise InputError(f"clean image {pairs.names[index]} holds NaN or infinity")
        if len(shown.zero) > clean.shape[2]:
            clean, perturbed = in_colour(clean), in_colour(perturbed)
        if perturbed.dtype == np.uint8 or (is_number := np.isfinite(perturbed)).all():
            return clean, perturbed, False
        return clean, np.where(is_number, perturbed, clean), True

    def measure(index: int) -> tuple[PixelStatistics, Symptoms]:
        clean, perturbed, has_nan = finite(index)
        name, change = pairs.names[index], Change(clean, perturbed, pairs.dust)
        return PixelStatistics.of(name, change, shown), symptoms_of(name, change, has_nan)

    statistics, found = PixelStatistics(shown), []
    with ProgressDisplay(len(pairs), progress) as display:
        for own, symptoms in in_parallel(measure, len(pairs)):
            statistics.add(own)
            found.append(symptoms)
            display.advance(1)
    worst = int(np.argmax(statistics.l2))
    largest = pairs.names[worst], *finite(worst)[:2]
    return Inspection(diagnose(found, budget, pairs.space), statistics, largest, pairs.notes)
