"""The self-contained page, built from the stored run alone."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from markupsafe import Markup

from pixelaudit.metrics.summary import Summary, summarise
from pixelaudit.report import wording
from pixelaudit.report.classes import recall_table
from pixelaudit.report.figures import as_svg
from pixelaudit.report.gallery import cards_of
from pixelaudit.report.pages import render, write_page
from pixelaudit.report.plots import plots_of
from pixelaudit.report.privacy import private_paths
from pixelaudit.report.repeat import repeating
from pixelaudit.report.tables import Grid
from pixelaudit.store import RunReader, queries

_LISTED_ERRORS = 100


def write_report(
    run: RunReader, path: Path, sections: Mapping[str, Sequence[Grid | str]], models: Sequence[str]
) -> None:
    """`run` is a snapshot. `models` are those that the sections name, maybe by their paths."""
    summary = summarise(run)
    script = (files("pixelaudit.report") / "templates/gallery.js").read_text(encoding="utf-8")
    write_page(
        "report.html.jinja",
        path,
        private=private_paths(run, models),
        summary=summary,
        recall=recall_table(summary),
        info=run.info,
        words=wording,
        plots=[(p.title, p.caption, as_svg(p.figure)) for p in plots_of(run, summary).values()],
        sections=sections,
        cards=cards_of(run),
        examples=queries.count_examples(run),
        errors=run.errors(_LISTED_ERRORS),
        command=repeating(run),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def summary_html(summary: Summary) -> str:
    """As a notebook shows it."""
    return render("answer.html.jinja", summary=summary, info=summary.info, words=wording)
