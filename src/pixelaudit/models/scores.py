"""Tells what kind of scores a model gives, and reads each kind as logits."""

from typing import Literal

import numpy as np

from pixelaudit.core.arrays import Floats
from pixelaudit.core.errors import ModelError

OutputKind = Literal["logits", "log-probabilities", "probabilities", "sigmoids"]

_SLACK = 1e-3
# Log-probabilities and masked logits reach minus infinity; differences must stay finite.
_FLOOR = -1e30
# Probabilities also come as percentages, and as bytes from a quantised model.
_TOTALS = (1, 100, 255)
# Features are the outputs of a ReLU, and there are many of them.
_FEWEST_FEATURES = 64


def detect_kind(raw: Floats) -> OutputKind:
    raw = raw[~np.isnan(raw).any(axis=1)]
    is_in_unit_range = raw.min() >= 0 and raw.max() <= 1
    if raw.shape[1] == 1:
        return "probabilities" if is_in_unit_range else "logits"
    if raw.min() >= 0 and any(_sums_to(raw, total) for total in _TOTALS):
        return "probabilities"
    if raw.max() <= 0 and _sums_to(np.exp(raw), 1):
        return "log-probabilities"
    return "sigmoids" if is_in_unit_range else "logits"


def _sums_to(rows: Floats, total: float) -> bool:
    """Rounding to two decimals moves the sum further than half precision does."""
    is_rounded = np.allclose(rows, rows.round(2), rtol=0, atol=1e-6)
    slack = min(0.005 * rows.shape[1], 0.1) if is_rounded else 0
    return bool(np.allclose(rows.sum(axis=1) / total, 1, atol=0.02 + slack))


def doubt_about(raw: Floats, kind: OutputKind) -> str:
    """Why the highest of these scores may not be the model's answer, if there is a reason."""
    if kind == "sigmoids":
        return (
            "its scores lie in 0..1 and do not add up to 1, as when each label has a threshold of "
            "its own. If the highest score is its answer, say --output sigmoids (output=)"
        )
    if kind == "logits" and raw.shape[1] >= _FEWEST_FEATURES and np.nanmin(raw) >= 0:
        return (
            f"none of its {raw.shape[1]:,} outputs is ever negative, as with the features of a "
            "network without a head. If they are class scores, say --output logits (output=)"
        )
    return ""


def to_logits(raw: Floats, kind: OutputKind) -> Floats:
    """The highest logit is always the highest raw score. A single output z means (0, z)."""
    if raw.shape[1] == 1:
        if kind != "logits":
            raw = _log_odds(np.exp(raw) if kind == "log-probabilities" else raw)
        return np.maximum(np.hstack([np.zeros_like(raw), raw]), _FLOOR)
    if kind in ("logits", "log-probabilities"):
        return np.maximum(raw, _FLOOR)
    logits = _log_odds(raw) if kind == "sigmoids" else _log(raw)
    # A logarithm can round two different scores to the same number.
    winners = raw.argmax(axis=1)
    if len(tied := np.flatnonzero(logits.argmax(axis=1) != winners)):
        logits[tied, winners[tied]] = np.nextafter(logits[tied].max(axis=1), np.inf)
    return logits


def _log(values: Floats) -> Floats:
    logs: Floats = np.log(np.maximum(values, np.finfo(values.dtype).smallest_subnormal))
    return logs


def _log_odds(probabilities: Floats) -> Floats:
    if (np.abs(probabilities - 0.5) > 0.5 + _SLACK).any():
        raise ModelError("its output was read as a probability but left 0..1: say --output logits")
    # A probability of exactly 1 is put one step above the number just below it.
    rest = np.maximum(1 - probabilities, np.finfo(probabilities.dtype).eps / 4)
    odds: Floats = _log(probabilities) - _log(rest)
    return odds
