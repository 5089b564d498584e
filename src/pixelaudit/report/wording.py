"""Phrases that the terminal and the page share."""

from pixelaudit.analysis.summary import AttackSummary

CAUTION = "Not found is not robust: a longer search may fool more. Intervals are 95%."


def counted(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"


def effort(summary: AttackSummary) -> str:
    """Mean queries an image against the cap, and gradient passes if there were any."""
    per_target = " a target" if summary.attack.target == "all" else ""
    text = f"{summary.mean_queries:,.0f} of {summary.attack.queries:,}{per_target}"
    if summary.mean_gradients:
        text += f", {summary.mean_gradients:,.0f} gradients"
    return text
