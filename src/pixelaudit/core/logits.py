"""Rows of logits, as NumPy arrays."""

import numpy as np

from pixelaudit.core.arrays import Floats

# Further below the top than this, a log-probability is mostly underflow.
UNDERFLOW_DEPTH = 60
TOLERANCE = 2e-4  # of the largest logit: two ways to compute the scores agree within it
# In a model that rounds, the last bits decide which way some values go, by a whole step.
TOLERANCE_AFTER_STEPS = 0.05
# Of the largest logit. Another batch or machine moves float32 logits by about a millionth.
_CLOSE_CALL = 1e-3


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    probabilities: Floats = powers / powers.sum(axis=-1, keepdims=True)
    return probabilities


def confidence_margin(logits: Floats, index: int) -> Floats:
    """How far one class is ahead of the best of the others."""
    ahead: Floats = logits[..., index] - np.delete(logits, index, axis=-1).max(axis=-1)
    return ahead


def disagreement(found: Floats, expected: Floats) -> float:
    """The largest error in some rows of logits, as a share of the largest logit that matters."""
    matters = ~(expected < expected.max(axis=1, keepdims=True) - UNDERFLOW_DEPTH)
    is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(found - expected), nan=np.inf)[matters & ~is_same]
    largest = np.abs(expected[matters & np.isfinite(expected)]).max(initial=1e-30)
    return float(errors.max(initial=0)) / float(largest)


def clearance(logits: Floats) -> Floats:
    """For each row: a margin that rounding cannot overturn. A certificate needs more than this."""
    matters = ~(logits < logits.max(axis=-1, keepdims=True) - UNDERFLOW_DEPTH)
    largest = np.where(matters, np.abs(logits), 0).max(axis=-1)
    return np.asarray(_CLOSE_CALL * np.maximum(largest, 1))
