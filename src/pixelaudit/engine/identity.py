"""What tells one model from another: its weights, its code, its settings and its scores."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.differences import differences
from pixelaudit.core.errors import ModelError
from pixelaudit.core.logits import UNDERFLOW_DEPTH
from pixelaudit.core.outcome import Sample
from pixelaudit.models import Model
from pixelaudit.models.code import object_digests
from pixelaudit.models.rules import MULTI_LABEL
from pixelaudit.oracle.confirmation import Judge
from pixelaudit.oracle.probes import cloudy_image
from pixelaudit.store import ExampleRecord, RunReader

OTHER_SCORES = "a model that gives other scores (other weights, preprocessing or code)"
# These say where the model is, and not what it computes.
_PLACES = ("device", "weights")
# Of the largest logit. Another machine's rounding stays well within it.
_TOLERANCE = 2e-3
_DRAWS, _STANDARD_ERRORS = 32, 6
_SCORED_AGAIN, _CONFIDENCE_TOLERANCE = 8, 0.02


def identity_of(model: Model) -> dict[str, Any]:
    """Of a calibrated model, as a run stores it."""
    assert model.classes is not None
    assert model.framing.size is not None
    shape = *model.framing.size, model.framing.channels or 3
    names = repr(model.classes.names).encode("utf-8", "backslashreplace")
    weights_digest: Callable[[], str | None] = getattr(
        model.backend, "weights_digest", lambda: None
    )
    weights = weights_digest()
    # Random scores, or answers alone, cannot show a small change, so arrays are compared as well.
    is_coarse = model.is_random or model.output == "labels"
    network = getattr(model.backend, "module", model.backend)
    code = object_digests(network, with_arrays=is_coarse and weights is None)
    draws = np.stack([_probe_scores(model, shape) for _ in range(_DRAWS if model.is_random else 1)])
    return {
        "weights digest": weights,
        **{name: value for name, value in model.settings.items() if name not in _PLACES},
        "size": "x".join(map(str, shape)),
        "resizing digest": str(model.framing),
        "classes": model.classes.count,
        "class names digest": hashlib.sha256(names).hexdigest() if model.classes.names else None,
        "output": MULTI_LABEL if model.rule.is_multi_label else model.output,
        "code": dict(sorted({**model.code, **code}.items())),
        "scores": draws.mean(axis=0).tolist(),
        "spread": draws.std(axis=0).tolist() if model.is_random else None,
    }


def _probe_scores(model: Model, shape: tuple[int, ...]) -> Floats:
    """For two synthetic images. They show a change in weights that cannot be seen."""
    rng = np.random.default_rng(0)
    images = [cloudy_image(shape, rng), rng.integers(256, size=shape, dtype=np.uint8)]
    logits = np.nan_to_num(model.logits(np.stack(images)), posinf=0, neginf=0)
    scores: Floats = logits.clip(logits.max(1, keepdims=True) - UNDERFLOW_DEPTH).ravel()
    return scores


def changes(stored: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    """How a job differs from a stored one, in words. What either cannot say is not compared."""
    then, now = dict(stored), dict(present)
    old, new = (
        {key: side.pop(key, None) for key in ("scores", "spread", "code")} for side in (then, now)
    )
    if now["size"] != then["size"]:
        del then["resizing digest"], now["resizing digest"]
    for key in ("class names digest", "output_name"):
        if then.get(key) is None or now.get(key) is None:
            then[key] = now[key] = None
    if changed := differences(then, now):
        return changed
    old_code, new_code = old["code"] or {}, new["code"]
    edited = [name for name in old_code if new_code.get(name, old_code[name]) != old_code[name]]
    if edited:
        name, _, kind = edited[0].rpartition(" ")
        return [f"other weights in {name}" if kind == "array" else f"other code in {name}"]
    if old["scores"] is None:
        return [] if then["weights digest"] else ["a random model that it cannot recognise"]
    return [] if _score_alike(old, new) else [OTHER_SCORES]


def _score_alike(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    if (old["spread"] is None) != (new["spread"] is None):
        return False
    noise = np.hypot(old["spread"] or 0, new["spread"] or 0) / np.sqrt(_DRAWS)
    allowed = _TOLERANCE * np.abs(old["scores"]).max() + _STANDARD_ERRORS * noise
    return bool((np.abs(np.subtract(old["scores"], new["scores"])) <= allowed).all())


def answers_as_stored(model: Model, image: Pixels, stored: Sample | ExampleRecord) -> bool:
    """A model that is random, or that fails just now, gets the benefit of the doubt."""
    if model.is_random:
        return True
    try:
        now = model.rule.confidence(Judge(model).logits([image])[0], stored.prediction or 0)
    except ModelError:
        return True
    return bool(abs(now - (stored.confidence or 0)) <= _CONFIDENCE_TOLERANCE)


def first_example_that_differs(model: Model, run: RunReader) -> str | None:
    """The path of a stored example that the model now answers otherwise, among a few."""
    for example in run.most_confident_examples(_SCORED_AGAIN):
        image = run.picture_if_whole(example.path)
        if image is not None and not answers_as_stored(model, image, example):
            return example.path
    return None
