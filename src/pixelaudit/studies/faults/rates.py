"""The chance that a fault changes the answer, over a group of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pixelaudit.metrics.rates import exact_interval
from pixelaudit.studies.faults.counts import Count, ImageCounts

_DRAWS = 10_000
_LEAST_SHOWN = 1e-4  # a lower bound below it is shown as 0, to keep a table narrow


def mean_interval(shares: Sequence[float]) -> tuple[float, float]:
    """Gaffke's 95% interval: a Bayesian bootstrap with one more image, at 0 or at 1.

    A few fragile images make most of the mean, and a sample may have none of them. The added
    image allows for that, where an interval from the sample's variance is far too narrow.
    """
    values, counts = np.unique(shares, return_counts=True)
    if np.isin(values, (0, 1)).all():  # then it is Clopper and Pearson's, which has a formula
        return exact_interval(sum(shares), len(shares))
    weights = np.random.default_rng(0).dirichlet([*counts, 1], _DRAWS)
    means, added = weights[:, :-1] @ values, weights[:, -1]
    return float(np.quantile(means, 0.025)), float(np.quantile(means + added, 0.975))


def percentage(share: float) -> str:
    """Without its sign. Rates span many powers of ten, so the digits are significant ones."""
    digits = 2 if share < 0.1 else 3
    return np.format_float_positional(100 * share, digits, fractional=False, trim="-")


@dataclass(frozen=True)
class FaultRate:
    """Of one fault, on the images of one class or of all. Each image has the same weight."""

    fault: str
    images: Sequence[ImageCounts]

    @cached_property
    def counts(self) -> list[Count]:
        """Of the images that are right without a fault."""
        return [image.counts[self.fault] for image in self.images if image.counts]

    @property
    def shares(self) -> list[float]:
        return [count.changed / count.trials for count in self.counts]

    @property
    def value(self) -> float | None:
        return float(np.mean(self.shares)) if self.counts else None

    @cached_property
    def interval(self) -> tuple[float, float]:
        return mean_interval(self.shares)

    @property
    def errors(self) -> int:
        return sum(bool(image.error) for image in self.images)

    @property
    def is_exact(self) -> bool:
        return bool(self.counts) and all(count.is_exact for count in self.counts)

    def as_dict(self) -> dict[str, float | None]:
        low, high = self.interval
        return {
            "rate": self.value,
            "low": low,
            "high": high,
            "images": len(self.counts),
            "images_affected": sum(count.changed > 0 for count in self.counts),
            "changed": sum(count.changed for count in self.counts),
            "trials": sum(count.trials for count in self.counts),
            "exact": self.is_exact,
            "nan": sum(count.nan for count in self.counts),
            "already_wrong": len(self.images) - len(self.counts) - self.errors,
            "errors": self.errors,
        }

    def __str__(self) -> str:
        if self.value is None:
            return "-"
        low, high = self.interval
        low = low if low >= _LEAST_SHOWN else 0
        return f"{percentage(self.value)}% ({percentage(low)} to {percentage(high)})"
