"""What counts as fooling a model, and how far an image is from it."""

from dataclasses import dataclass

import numpy as np

from pixelaudit.core.arrays import Floats

# Further below the top than this, a log-probability is mostly underflow.
UNDERFLOW_DEPTH = 60


@dataclass(frozen=True)
class Goal:
    """Make the model predict `target`, or anything but `label` if there is no target."""

    label: int
    target: int | None = None

    def margin(self, logits: Floats) -> Floats:
        """How many logits short of the goal each row is; below zero, it has reached it."""
        if self.target is None:
            return lead(logits, self.label)
        return -lead(logits, self.target)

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
