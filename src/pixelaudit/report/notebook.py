"""A run's summary as a notebook shows it."""

from pixelaudit.analysis.summary import Summary
from pixelaudit.report import wording
from pixelaudit.report.pages import render
from pixelaudit.report.text import main_budgets


def summary_html(summary: Summary) -> str:
    values = {"info": summary.info, "words": wording, "budgets": main_budgets(summary)}
    return render("answer.html.jinja", summary=summary, **values)
