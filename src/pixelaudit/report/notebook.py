"""A run's summary as a notebook shows it."""

from pixelaudit.metrics.summary import Summary
from pixelaudit.report import wording
from pixelaudit.report.pages import render
from pixelaudit.report.text import accuracy_rows


def summary_html(summary: Summary) -> str:
    return render(
        "answer.html.jinja",
        summary=summary,
        info=summary.info,
        words=wording,
        accuracy_rows=accuracy_rows,
    )
