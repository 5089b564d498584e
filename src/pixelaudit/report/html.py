"""The self-contained page, built from the stored run alone."""

import base64
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from pixelaudit.analysis.comparison import stored_comparisons
from pixelaudit.analysis.protection import stored_measures
from pixelaudit.analysis.rates import Rate
from pixelaudit.analysis.summary import Summary, summarise
from pixelaudit.analysis.transfer import stored_pairs
from pixelaudit.core.arrays import Pixels
from pixelaudit.core.budget import NORM_NAMES, Budget, Norm
from pixelaudit.core.files import replacing
from pixelaudit.core.outcome import Example, Outcome
from pixelaudit.report import wording
from pixelaudit.report.comparison import comparison_grid, comparison_notes
from pixelaudit.report.protection import protection_grids, protection_notes
from pixelaudit.report.tables import Grid
from pixelaudit.report.transfer import transfer_grids, transfer_notes
from pixelaudit.store import RunReader
from pixelaudit.store.png import encode_png

_GALLERY_BYTES = 6_000_000
_GALLERY_CARDS = 200
_LISTED_ERRORS = 100


@dataclass(frozen=True)
class _Card:
    outcome: Outcome
    example: Example
    clean_png: str
    fooled_png: str
    change_png: str = ""  # for a faint change


@dataclass(frozen=True)
class _Curve:
    axis: str
    rows: dict[Budget, Rate]
    # Each budget's label, and where to draw it from 0 to 1: across on a log scale, and up.
    points: list[tuple[str, float, float]]


def write_report(run: RunReader, path: Path) -> Path:
    environment = Environment(
        loader=PackageLoader("pixelaudit.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    summary = summarise(run)
    [(examples,)] = run.rows("SELECT count(*) FROM examples")
    page = environment.get_template("report.html.jinja").render(
        summary=summary,
        info=run.info,
        words=wording,
        headline=_headline(summary),
        curves=[_curve(summary, norm) for norm in dict.fromkeys(b.norm for b in summary.accuracy)],
        sections=list(_sections(run)),
        cards=list(_cards(run)),
        examples=examples,
        errors=run.errors(_LISTED_ERRORS),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")
    return path


def _headline(summary: Summary) -> list[tuple[Budget, Rate]]:
    """For each norm, the first budget that did harm; the largest if none did."""
    chosen: dict[str, tuple[Budget, Rate]] = {}
    for budget, rate in summary.accuracy.items():
        is_settled = budget.norm in chosen and chosen[budget.norm][1] != summary.clean_accuracy
        if rate.total and not is_settled:
            chosen[budget.norm] = budget, rate
    return list(chosen.values())


def _sections(run: RunReader) -> Iterator[tuple[list[Grid], list[str]]]:
    """The tables and notes of each later measurement that the run holds."""
    if pairs := stored_pairs(run):
        yield transfer_grids(pairs), transfer_notes(pairs)
    rows, notes = stored_measures(run)
    if rows:
        yield protection_grids(rows), protection_notes(rows, notes)
    for comparison in stored_comparisons(run):
        yield [comparison_grid(comparison)], comparison_notes(comparison)


def _cards(run: RunReader) -> Iterator[_Card]:
    """An equal share of the gallery for each attack."""
    for attack in run.attacks:
        room = _GALLERY_BYTES / len(run.attacks)
        pairs = ((outcome, e) for outcome in run.outcomes(attack.text) for e in outcome.examples)
        for outcome, example in islice(pairs, math.ceil(_GALLERY_CARDS / len(run.attacks))):
            shown = [example.clean, example.image]
            shown += [] if attack.norm == "pixels" else [_amplified(example)]
            pictures = [base64.b64encode(encode_png(pixels)).decode() for pixels in shown]
            yield _Card(outcome, example, *pictures)
            room -= sum(map(len, pictures))
            if room < 0:
                break


def _amplified(example: Example) -> Pixels:
    """The change about mid-grey, with its largest value at black or white."""
    change = example.image.astype(np.float32) - example.clean
    return np.array(np.rint(127.5 + change * (0.5 / example.size.linf)), np.uint8)


def _curve(summary: Summary, norm: Norm) -> _Curve:
    rows = {budget: rate for budget, rate in summary.accuracy.items() if budget.norm == norm}
    places = [math.log(budget.limit or 1) for budget in rows]
    points = [
        (str(budget).removeprefix(f"{NORM_NAMES.get(norm)} ").split()[0], share, rate.value or 0.0)
        for (budget, rate), place in zip(rows.items(), places, strict=True)
        if len(rows) > 2
        for share in [(place - places[0]) / (places[-1] - places[0])]
    ]
    return _Curve(NORM_NAMES.get(norm, "pixels changed"), rows, points)
