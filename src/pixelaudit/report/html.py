"""The self-contained page, built from the stored run alone."""

import base64
import hashlib
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from markupsafe import Markup

from pixelaudit.metrics.comparison import stored_comparisons
from pixelaudit.metrics.protection import stored_measures
from pixelaudit.metrics.summary import summarise
from pixelaudit.metrics.transfer import stored_pairs
from pixelaudit.report import wording
from pixelaudit.report.comparison import comparison_grid, comparison_notes
from pixelaudit.report.figures import as_svg
from pixelaudit.report.gallery import cards_of
from pixelaudit.report.inspection import inspection_parts, stored_inspections
from pixelaudit.report.pages import write_page
from pixelaudit.report.plots import plots_of
from pixelaudit.report.privacy import private_paths
from pixelaudit.report.protection import protection_grids, protection_notes
from pixelaudit.report.repeat import repeating
from pixelaudit.report.tables import Grid
from pixelaudit.report.text import accuracy_rows
from pixelaudit.report.transfer import transfer_grids, transfer_notes
from pixelaudit.store import RunReader, queries

_LISTED_ERRORS = 100


def write_report(run: RunReader, path: Path) -> None:
    """`run` is a snapshot."""
    summary = summarise(run)
    script = (files("pixelaudit.report") / "templates/gallery.js").read_text(encoding="utf-8")
    write_page(
        "report.html.jinja",
        path,
        private=private_paths(run),
        summary=summary,
        info=run.info,
        words=wording,
        accuracy_rows=accuracy_rows,
        plots=[(p.title, p.caption, as_svg(p.figure)) for p in plots_of(run, summary).values()],
        sections=dict(_sections(run)),
        cards=list(cards_of(run)),
        examples=queries.count_examples(run),
        errors=run.errors(_LISTED_ERRORS),
        command=repeating(run),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def _sections(run: RunReader) -> Iterator[tuple[str, list[Grid | str]]]:
    """The tables and notes of each later measurement that the run holds."""
    if pairs := stored_pairs(run):
        yield "Transfer", [*transfer_grids(pairs), *transfer_notes(pairs)]
    if inspections := stored_inspections(run):
        yield (
            "Pixels",
            [p for name, f in inspections.items() for p in inspection_parts(f, f"{name}: ")],
        )
    rows, notes = stored_measures(run)
    if rows:
        yield "Defences", [*protection_grids(rows), *protection_notes(rows, notes)]
    parts: list[Grid | str] = []
    for comparison in stored_comparisons(run):
        parts += [comparison_grid(comparison), *comparison_notes(comparison)]
    if parts:
        yield "Comparisons", parts
