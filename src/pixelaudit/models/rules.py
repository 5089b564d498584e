"""Fits the decision rule that the user stated to the scores that the model gives."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.core.rule import Rule
from pixelaudit.models.scores import OutputKind

MULTI_LABEL = "multi-label"


def stated_rule(threshold: float | Sequence[float] | None, top_k: int, output: str | None) -> Rule:
    try:
        thresholds = () if threshold is None else np.ravel(threshold).astype(float).tolist()
    except (TypeError, ValueError):
        thresholds = [np.nan]
    if threshold is not None and not (thresholds and all(0 < t < 1 for t in thresholds)):
        raise InputError(
            f"a threshold is a probability between 0 and 1, not {threshold!r:.60}. For a threshold "
            "on a logit, give its sigmoid"
        )
    is_multi_label = output == MULTI_LABEL or len(thresholds) > 1
    rule = Rule(tuple(thresholds), require_whole("top-k", top_k), is_multi_label)
    if rule.top_k > 1 and (rule.thresholds or rule.is_multi_label):
        raise InputError("a model decides by its top k or by thresholds: give one or the other")
    return rule


def fitted_rule(rule: Rule, kind: OutputKind, outputs: int) -> Rule:
    """`outputs` is the number of scores for an image."""
    if rule.is_argmax:
        return rule
    if kind == "labels":
        raise InputError("it gives only its answer, so it takes no threshold and no top k")
    if rule.top_k >= max(outputs, 2):
        raise InputError(f"with {max(outputs, 2)} classes, its top {rule.top_k} is always right")
    if rule.top_k > 1:
        return rule
    thresholds = rule.thresholds or (0.5,)
    if len(thresholds) not in (1, outputs):
        raise InputError(f"it has {outputs} outputs, and {len(thresholds)} thresholds were given")
    if outputs > 1 and (rule.is_multi_label or kind == "sigmoids"):
        if kind not in ("logits", "sigmoids"):
            raise InputError(f"its {kind} are those of one class among several, and not of labels")
        each = thresholds * (outputs // len(thresholds))
        return replace(rule, thresholds=each, is_multi_label=True)
    if outputs > 2:
        raise InputError(
            f"one threshold cannot choose among its {outputs} classes. If each output is a label "
            f"of its own, say --output {MULTI_LABEL} (output=)"
        )
    return Rule(thresholds)
