"""Tells what kind of scores a model gives, and reads each kind as logits."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pixelaudit.core.arrays import Floats
from pixelaudit.core.errors import ModelError

OutputKind = Literal["logits", "log-probabilities", "probabilities", "sigmoids", "labels"]

_SLACK = 1e-3
# Log-probabilities and masked logits reach minus infinity; differences must stay finite.
_FLOOR = -1e30
# Probabilities also come as percentages, and as bytes from a quantised model.
_TOTALS = (1, 100, 255)
# Features are the outputs of a ReLU, and there are many of them.
_FEWEST_FEATURES = 64


def detect_kind(raw: Floats, is_multi_label: bool = False) -> OutputKind:
    raw = raw[~np.isnan(raw).any(axis=1)]
    is_in_unit_range = raw.min() >= 0 and raw.max() <= 1
    if raw.shape[1] == 1:
        return "probabilities" if is_in_unit_range else "logits"
    if is_multi_label:  # its sigmoids may happen to add up to 1
        return "sigmoids" if is_in_unit_range else "logits"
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
            "its own. If so, say --output multi-label (output=); if the highest score is its "
            "answer, say --output sigmoids"
        )
    if kind == "logits" and raw.shape[1] >= _FEWEST_FEATURES and np.nanmin(raw) >= 0:
        return (
            f"none of its {raw.shape[1]:,} outputs is ever negative, as with the features of a "
            "network without a head. If they are class scores, say --output logits (output=)"
        )
    return ""


def logits_of(raw: Floats, kind: OutputKind) -> Floats:
    """The highest logit is always the highest raw score."""
    logits: Floats = to_logits(torch.from_numpy(raw), kind).numpy()
    if _is_squashed_alone(raw.shape[1], kind) and (np.abs(raw - 0.5) > 0.5 + _SLACK).any():
        raise ModelError("its output was read as a probability but left 0..1: say --output logits")
    if raw.shape[1] > 1 and kind != "logits":
        # A logarithm can round two different scores to the same number.
        winners = raw.argmax(axis=1)
        tied = np.flatnonzero(logits.argmax(axis=1) != winners)
        logits[tied, winners[tied]] = np.nextafter(logits[tied].max(axis=1), np.inf)
    return logits


def to_logits(raw: Tensor, kind: OutputKind) -> Tensor:
    """Autograd can follow it. A single output z means the logits (0, z)."""
    width = raw.shape[1]
    if width == 1 and kind == "log-probabilities":
        raw, kind = raw.exp(), "probabilities"
    logits = raw
    if kind in ("probabilities", "sigmoids", "labels"):
        limits = torch.finfo(raw.dtype)
        # The gradient is 1 / raw, which must stay finite.
        logits = raw.clamp_min(limits.tiny * (1 if raw.requires_grad else limits.eps)).log()
        if _is_squashed_alone(width, kind):
            # A probability of exactly 1 is put one step above the number just below it.
            logits = logits - (1 - raw).clamp_min(limits.eps / 4).log()
    return (functional.pad(logits, (1, 0)) if width == 1 else logits).clamp_min(_FLOOR)


def _is_squashed_alone(width: int, kind: OutputKind) -> bool:
    return kind == "sigmoids" or (kind == "probabilities" and width == 1)
