"""Tries a model on a few images, and learns how it must be asked and what it returns."""

import re
from dataclasses import replace

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.backoff import Backoff
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.logits import TOLERANCE, UNDERFLOW_DEPTH, disagreement
from pixelaudit.core.resize import frame
from pixelaudit.models.model import Model
from pixelaudit.models.outputs import choose_output, scores_in
from pixelaudit.models.scores import OutputKind, detect_kind, doubt_about, logits_of

# Past this share of the largest logit, a batch would mislead a search, and not only a close call.
_MISLEADING_BATCH_EFFECT = 0.01
_LARGE_IMAGE = 2**22


def calibrate(model: Model, image: Pixels, likely_channels: int) -> Model:
    """A model that does not say whether it is grey or colour is offered both."""
    stated = model.framing.channels
    failures = []
    for channels in [stated] if stated else [likely_channels, 4 - likely_channels]:
        framed = frame(image, replace(model.framing, channels=channels))
        try:
            return _calibrated(model, framed)
        except ModelError as error:
            about_size = re.search("size|shapes|dimension|bounds|height|width", str(error))
            hint = "; is that its size?" if about_size else ""
            kind = "grey" if channels == 1 else "colour"
            size = "x".join(map(str, framed.shape[:2]))
            failures.append(f"{model.name} fails on {size} {kind} images{hint} ({error})")
        except InputError as error:
            raise InputError(f"{model.name} cannot be audited: {error}") from error
    raise InputError(failures[0])


def _calibrated(model: Model, image: Pixels) -> Model:
    noise = np.random.default_rng(0).integers(256, size=image.shape, dtype=np.uint8)
    # The dim copy has another range than its batch, which shows any statistic taken over a batch.
    probes = np.stack([image, image // 3, noise, np.zeros_like(image), np.full_like(image, 255)])
    if image.size > _LARGE_IMAGE:  # five at once could take more memory than the audit itself
        model = replace(model, backoff=Backoff(2))
    model, together = _with_output_chosen(replace(model, asks_alone=False), probes)
    if np.isnan(together[0]).any():
        raise InputError("it returns NaN for the first image: check its weights")
    count = max(2, together.shape[1])
    if model.classes is not None and model.classes.count != count:
        raise InputError(f"it has {count} classes, but {model.classes.count} names were given")
    model = replace(model, classes=model.classes or Classes(count))
    try:
        first = model.raw(probes[:1])
    except ModelError:  # a bare `squeeze()` makes many models fail on a batch of one
        model = replace(model, smallest_batch=2)
        first = model.raw(probes[:1])
    again, dim = model.raw(probes[:1]), model.raw(probes[1:2])
    is_random = not np.allclose(first, again, rtol=1e-3, atol=1e-4)
    seen = np.concatenate([together, first, dim])
    kind = _kind_of(seen, model.output)
    height, width, channels = image.shape
    model = replace(
        model,
        framing=replace(model.framing, size=(height, width), channels=channels),
        output=kind,
        doubt=model.doubt if model.output else doubt_about(seen, kind),
        has_one_output=together.shape[1] == 1,
        is_random=is_random,
        returns_nan=bool(np.isnan(together).any()),
    )
    effect = disagreement(model.as_logits(together[:2]), model.as_logits(seen[-2:]))
    effect = 0 if is_random else effect
    is_half = getattr(model.backend, "is_half_precision", False)
    model = replace(
        model,
        ignores_its_batch=effect <= TOLERANCE and _are_fine(together[:2], kind),
        asks_alone=effect > _MISLEADING_BATCH_EFFECT and not is_half,
    )
    if hasattr(model.backend, "asked_as"):
        copies = model.smallest_batch if model.asks_alone else None
        model = replace(model, backend=model.backend.asked_as(model.output_name, copies))
    return model


def _with_output_chosen(model: Model, probes: Pixels) -> tuple[Model, Floats]:
    outputs = model.outputs(probes)
    name = model.output_name
    if name is None:
        name = choose_output(outputs, len(probes), model.classes)
    elif name not in outputs:
        known = ", ".join(filter(None, outputs)) or "one, which has no name"
        raise InputError(f"it has no output {name!r} for --output-name, only {known}")
    provenance = replace(model.provenance, output_name=name if len(outputs) > 1 else None)
    model = replace(model, output_name=name, provenance=provenance)
    return model, scores_in(outputs, name, len(probes))


def _are_fine(raw: Floats, kind: OutputKind) -> bool:
    """Rounded or saturated scores can agree between two batches by chance."""
    low_bits = raw.astype(np.float32).view(np.uint32) & 0x1FFF  # those that half precision lacks
    with np.errstate(invalid="ignore"):  # a log-probability may be minus infinity
        is_fine = (low_bits != 0) & (np.abs(raw - raw.round(3)) > 1e-7 * np.abs(raw))
    second, first = np.sort(logits_of(raw, kind), axis=1)[:, -2:].T
    return bool(is_fine.any(axis=1).all() and (first - second < UNDERFLOW_DEPTH).all())


def _kind_of(raw: Floats, stated: OutputKind | None) -> OutputKind:
    detected = detect_kind(raw)
    if stated is not None:
        return "sigmoids" if (stated, detected) == ("probabilities", "sigmoids") else stated
    if raw.shape[1] == 1 and raw.min() >= 0 and raw.max() > 1 and (raw == np.rint(raw)).all():
        raise InputError(
            "it seems to return class numbers: return its scores, or say --output logits"
        )
    return detected
