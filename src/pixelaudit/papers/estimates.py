"""Our figures as table cells: each with its 95% interval and its sample size."""

from collections.abc import Iterable

import numpy as np
from scipy.special import stdtrit

from pixelaudit.metrics.rates import Rate, exact_interval
from pixelaudit.report.tables import DASH


def share(flags: Iterable[object]) -> str:
    rate = Rate.of(flags)
    return _percent(rate.value or 0, rate.interval, rate.total)


def clustered_share(shares: Iterable[float], trials: int) -> str:
    """Of `trials` on each image. They succeed together, so they count as fewer (Korn, Graubard)."""
    values = np.array(list(shares))
    if not (images := len(values)):
        return DASH
    rate = float(values.mean())
    variance = values.var(ddof=1) / images if images > 1 else 0
    effective = (
        np.clip(rate * (1 - rate) / variance, images, trials * images) if variance else images
    )
    return _percent(rate, exact_interval(rate * effective, effective), images)


def mean_share(shares: Iterable[float]) -> str:
    values = np.array(list(shares))
    low, high = _student(values) or (0, 1)
    return _percent(values.sum() / max(len(values), 1), (max(low, 0), min(high, 1)), len(values))


def mean(
    numbers: Iterable[float], form: str = ",.0f", least: float = 0, most: float = np.inf
) -> str:
    """The interval is kept between the `least` and the `most` that such a number can be."""
    values = np.array(list(numbers))
    if not len(values):
        return DASH
    ends = _student(values)
    interval = (
        "" if ends is None else f"{max(ends[0], least):{form}} to {min(ends[1], most):{form}}; "
    )
    return f"{values.mean():{form}} ({interval}n={len(values):,})"


def _student(values: np.ndarray) -> tuple[float, float] | None:
    if len(values) < 2:
        return None
    reach = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5
    return values.mean() - reach, values.mean() + reach


def _percent(value: float, interval: tuple[float, float], count: int) -> str:
    low, high = interval
    return f"{value:.1%} ({100 * low:.0f} to {100 * high:.0f}; n={count:,})" if count else DASH
