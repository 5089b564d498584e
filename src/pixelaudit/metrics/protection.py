"""What detectors and defences achieve against one attack."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Floats, Ints
from pixelaudit.defences.detectors import threshold_for
from pixelaudit.metrics.rates import Rate
from pixelaudit.store import RunReader

EXTRA = "defences"


@dataclass(frozen=True)
class Measure:
    """One row of the table. What does not apply to its kind is None."""

    attack: str
    kind: str  # "none", "defence" or "detector"
    name: str
    # Of the images that are right, and not flagged, when clean: fooled by a search that knows it.
    fresh_success: Rate | None = None
    fresh_accuracy: Rate | None = None  # right after that search, of all its images
    clean_accuracy: Rate | None = None
    accuracy_lost: float | None = None  # against no defence, on the same images
    undone: Rate | None = None  # stored examples that get their label back
    added_seconds: float | None = None  # for each image
    auc: float | None = None
    detected: Rate | None = None  # stored examples
    false_positives: Rate | None = None
    threshold: float | None = None  # fitted on all the clean images

    def as_dict(self) -> dict[str, Any]:
        return Rate.spell_out(self)


def stored_measures(run: RunReader) -> tuple[list[Measure], list[str]]:
    def revive(stored: Any) -> tuple[list[Measure], list[str]]:
        return [Measure(**Rate.revive(row)) for row in stored["rows"]], list(stored["notes"])

    return run.extra(EXTRA, revive) or ([], [])


def roc_auc(clean: Floats, examples: Floats) -> float | None:
    """The chance that an example outscores a clean image, with ties as half."""
    if not (len(clean) and len(examples)):
        return None
    ordered = np.sort(clean)
    beaten = np.searchsorted(ordered, examples, "left") + np.searchsorted(
        ordered, examples, "right"
    )
    return float(beaten.mean() / 2 / len(clean))


class Halves:
    """Splits clean images in two, so that each half is judged by the other's threshold.

    An example goes with its clean image, and so do copies of one image.
    """

    def __init__(self, digests: Sequence[str]) -> None:
        self._half = {digest: rank % 2 for rank, digest in enumerate(sorted(set(digests)))}
        self.of_clean = self.of(digests)

    def of(self, digests: Sequence[str]) -> Ints:
        return np.array([self._half.get(d, int(d[-1], 16) % 2) for d in digests], int)

    @property
    def smaller(self) -> int:
        return int(np.bincount(self.of_clean, minlength=2).min())

    def thresholds(self, clean_scores: Floats, false_positive_rate: float) -> Floats:
        """For each half."""
        others = (clean_scores[self.of_clean != half] for half in (0, 1))
        return np.array([threshold_for(scores, false_positive_rate) for scores in others])
