"""The self-contained page, built from the stored run alone."""

import base64
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from pixelaudit.analysis.rates import Rate
from pixelaudit.analysis.summary import Summary, summarise
from pixelaudit.core.errors import InputError
from pixelaudit.core.outcome import Example, Outcome
from pixelaudit.report import wording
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
        fewest=_first_harmful_budget(summary),
        curve=_curve(summary.accuracy_by_pixels),
        cards=list(_cards(run)),
        examples=examples,
        errors=run.errors(_LISTED_ERRORS),
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    return path


def _first_harmful_budget(summary: Summary) -> int:
    """The budget for the headline; the largest if none did any harm."""
    accuracy = summary.accuracy_by_pixels
    harmful = (k for k, rate in accuracy.items() if rate.count < summary.clean_accuracy.count)
    return next(harmful, max(accuracy))


def _cards(run: RunReader) -> Iterator[_Card]:
    """An equal share of the gallery for each attack."""
    for attack in run.attacks:
        room = _GALLERY_BYTES / len(run.attacks)
        pairs = ((outcome, e) for outcome in run.outcomes(attack.text) for e in outcome.examples)
        for outcome, example in islice(pairs, math.ceil(_GALLERY_CARDS / len(run.attacks))):
            pictures = [
                base64.b64encode(encode_png(p)).decode() for p in (example.clean, example.image)
            ]
            yield _Card(outcome, example, *pictures)
            room -= sum(map(len, pictures))
            if room < 0:
                break


def _curve(accuracy: dict[int, Rate]) -> list[tuple[int, float, float]]:
    """Pixels, and where to draw them from 0 to 1: across on a log scale, and up."""
    span = math.log(max(accuracy)) if len(accuracy) > 2 else 0
    points = accuracy.items() if span else ()
    return [(pixels, math.log(pixels) / span, rate.value or 0.0) for pixels, rate in points]
