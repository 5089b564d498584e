"""Reads whatever a model returns as logits."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from pixelaudit.core.arrays import Floats
from pixelaudit.core.errors import ModelError

OutputKind = Literal["logits", "log-probabilities", "probabilities"]
_SLACK = 1e-3
# Log-probabilities and masked logits reach minus infinity; differences must stay finite.
_FLOOR = -1e30


def unwrap(result: Any) -> Any:
    """The scores inside a tuple, a dict or an object with `.logits`."""
    if hasattr(result, "logits"):
        return result.logits
    if isinstance(result, Mapping):
        for key in ("logits", "scores", "out", "output", *(result if len(result) == 1 else ())):
            if key in result:
                return result[key]
        raise ValueError(f"its result has the keys {list(result)}, and none is 'logits'")
    if isinstance(result, tuple) or (isinstance(result, list) and np.ndim(result[0]) == 2):
        return result[0]
    return result


def detect_kind(raw: Floats) -> OutputKind:
    raw = raw[~np.isnan(raw).any(axis=1)]
    single = raw.shape[1] == 1
    if raw.min() >= 0 and raw.max() <= 1 and (single or _sums_to_one(raw)):
        return "probabilities"
    if not single and raw.max() <= 0 and _sums_to_one(np.exp(raw)):
        return "log-probabilities"
    return "logits"


def _sums_to_one(rows: Floats) -> bool:
    return bool(np.allclose(rows.sum(axis=1), 1, atol=10 * _SLACK))


def to_logits(raw: Floats, kind: OutputKind) -> Floats:
    """A single output is the second of two classes: a logit z means (0, z)."""
    single = raw.shape[1] == 1
    if single and kind == "log-probabilities":
        raw, kind = np.exp(raw), "probabilities"
    if kind != "probabilities":
        return np.maximum(np.hstack([np.zeros_like(raw), raw]) if single else raw, _FLOOR)
    if single and (np.abs(raw - 0.5) > 0.5 + _SLACK).any():
        raise ModelError("its output was read as a probability but left 0..1: say --output logits")
    probabilities = np.hstack([1 - raw, raw]) if single else raw
    logits: Floats = np.log(np.maximum(probabilities, np.finfo(raw.dtype).smallest_subnormal))
    return logits
