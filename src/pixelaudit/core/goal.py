"""What counts as fooling a model, and how far an image is from it."""

from dataclasses import dataclass

import numpy as np

from pixelaudit.core.arrays import Floats

# Further below the top than this, a log-probability is mostly underflow.
UNDERFLOW_DEPTH = 60
TOLERANCE = 2e-4  # of the largest logit: two ways to compute the scores agree within it
TIE = 1e-30  # by how much a tie is won


@dataclass(frozen=True)
class Goal:
    """Make the model predict `target`, or anything but `label` if there is no target."""

    label: int
    target: int | None = None

    def margin(self, logits: Floats) -> Floats:
        """How many logits short of the goal each row is; below zero, it has reached it.

        The answer is the first of the highest scores, so a tie may reach the goal too.
        """
        own = self.label if self.target is None else self.target
        margin = lead(logits, own) if self.target is None else -lead(logits, own)
        is_reached = (logits.argmax(axis=-1) == own) == (self.target is not None)
        return np.where((margin == 0) & is_reached, -TIE, margin).astype(margin.dtype)

    def loss(self, logits: Floats) -> Floats:
        """The paper's fitness as log-odds, lower being better.

        It orders rows as the probability of the label (or of missing the target) does, but
        does not saturate.
        """
        own = self.label if self.target is None else self.target
        others = np.delete(logits, own, axis=-1).astype(np.float64)
        odds: Floats = logits[..., own] - np.logaddexp.reduce(others, axis=-1)
        return odds if self.target is None else -odds


def lead(logits: Floats, index: int) -> Floats:
    """How far one class is ahead of the best of the others."""
    others = logits.copy()
    others[..., index] = -np.inf
    ahead: Floats = logits[..., index] - others.max(axis=-1)
    return ahead


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    probabilities: Floats = powers / powers.sum(axis=-1, keepdims=True)
    return probabilities


def disagreement(found: Floats, expected: Floats) -> float:
    """The largest error in some rows of logits, as a share of the largest logit that matters."""
    matters = ~(expected < expected.max(axis=1, keepdims=True) - UNDERFLOW_DEPTH)
    is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(found - expected), nan=np.inf)[matters & ~is_same]
    largest = np.abs(expected[matters & np.isfinite(expected)]).max(initial=1e-30)
    return float(errors.max(initial=0)) / float(largest)
