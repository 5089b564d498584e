"""Phrases that the terminal and the page share."""

from pixelaudit.analysis.summary import AttackSummary
from pixelaudit.core.budget import Budget
from pixelaudit.core.outcome import Outcome
from pixelaudit.report.tables import DASH
from pixelaudit.store import RunInfo

CAUTION = "Not found is not robust: a longer search may fool more. Intervals are 95%."


def counted(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"


def effort(summary: AttackSummary) -> str:
    """Mean queries an image against the cap, and gradient passes if there were any."""
    per_target = " a target" if summary.attack.target == "all" else ""
    if summary.attack.uses_gradients and summary.attack.norm != "pixels":
        return f"{summary.mean_gradients:,.0f} of {summary.attack.queries:,} gradients{per_target}"
    text = f"{summary.mean_queries:,.0f} of {summary.attack.queries:,}{per_target}"
    if summary.mean_gradients:
        text += f", {summary.mean_gradients:,.0f} gradients"
    return text


def typical_change(summary: AttackSummary) -> str:
    """The median size of its examples, in the attack's own norm."""
    median = getattr(summary, f"median_{summary.attack.norm}")
    return DASH if median is None else str(Budget(summary.attack.norm, median))


def spent(outcome: Outcome) -> str:
    if outcome.queries:
        return f"{outcome.queries:,} {'query' if outcome.queries == 1 else 'queries'}"
    return counted(outcome.gradients, "gradient") if outcome.gradients else "from a smaller budget"


def model_in_words(info: RunInfo) -> str:
    """What the model is fed and what it gives, so that a wrong guess is seen at once."""
    settings, fed = info.model_settings, "8-bit pixels"
    if "mean" in settings:
        mean, std = (",".join(f"{v:.6g}" for v in settings[key]) for key in ("mean", "std"))
        fed = f"{'BGR ' * settings['bgr']}pixels in 0..{settings['scale']:g}"
        fed += "" if (mean, std) == ("0", "1") else f", less {mean}, over {std}"
    size = "x".join(map(str, info.size))
    return f"The model gets {size} {fed}, and gives {info.output} for {info.classes:,} classes."
