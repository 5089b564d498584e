"""Tries a model on a few images, and learns how it must be asked and what it returns."""

import time
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Floats, Ints, Pixels, to_bytes
from pixelaudit.core.backoff import Backoff
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.logits import TOLERANCE, UNDERFLOW_DEPTH, disagreement
from pixelaudit.core.resize import frame
from pixelaudit.models.answers import are_plainly_answers, choose_answers, classes_of, one_hot
from pixelaudit.models.class_lists import without_background
from pixelaudit.models.diagnosis import require_classifier, why_it_fails
from pixelaudit.models.model import Model
from pixelaudit.models.outputs import choose_output, scores_in
from pixelaudit.models.rules import fitted_rule
from pixelaudit.models.scores import OutputKind, detect_kind, doubt_about, logits_of

# Past this share of the largest logit, a batch would mislead a search, and not only a close call.
_MISLEADING_BATCH_EFFECT = 0.01
_LARGE_IMAGE = 2**22
_HALVINGS, _REPEATS = 10, 16


def calibrate(
    model: Model, image: Pixels, likely_channels: int, likely_classes: Classes | None = None
) -> Model:
    """A model that does not say whether it is grey or colour is offered both.

    `likely_classes` serve a model that gives only its answer, and whose classes were not stated.
    """
    stated = model.framing.channels
    failures = []
    for channels in [stated] if stated else [likely_channels, 4 - likely_channels]:
        framed = frame(image, replace(model.framing, channels=channels))
        try:
            return _calibrated(model, framed, likely_classes)
        except ModelError as error:
            failures.append(why_it_fails(model, framed, error))
        except InputError as error:
            raise InputError(f"{model.name} cannot be audited: {error}") from error
    raise InputError(failures[0])


def _calibrated(model: Model, image: Pixels, likely_classes: Classes | None) -> Model:
    noise = np.random.default_rng(0).integers(256, size=image.shape, dtype=np.uint8)
    # The dim copy has another range than its batch, which shows any statistic taken over a batch.
    probes = np.stack([image, image // 3, noise, np.zeros_like(image), np.full_like(image, 255)])
    if image.size > _LARGE_IMAGE:  # five at once could take more memory than the audit itself
        model = replace(model, backoff=Backoff(2))
    started = time.perf_counter()
    model = replace(model, asks_alone=False)
    try:
        model, together = _with_output_chosen(model, probes, likely_classes)
    except ModelError:
        if model.provenance.is_served or not _takes_one_image(model, probes[:1], likely_classes):
            raise
        model, together = _with_output_chosen(_one_at_a_time(model), probes, likely_classes)
    seconds = (time.perf_counter() - started) / len(probes)
    if np.isnan(together[0]).any():
        raise InputError("it returns NaN for the first image: check its weights")
    count = max(2, together.shape[1])
    if model.classes is not None and model.classes.count == count + 1:
        model = replace(model, classes=without_background(model.classes))
    if model.classes is not None and model.classes.count != count:
        given = "names were given" if model.classes.names else "were given"
        raise InputError(f"it has {count} classes, but {model.classes.count} {given}")
    model = replace(model, classes=model.classes or Classes(count))
    try:
        first = model.raw(probes[:1])
    except ModelError:  # a bare `squeeze()` makes many models fail on a batch of one
        model = replace(model, smallest_batch=2)
        first = model.raw(probes[:1])
    started = time.perf_counter()
    again, dim = model.raw(probes[:1]), model.raw(probes[1:2])
    seconds = min(seconds, (time.perf_counter() - started) / 2)
    is_random = not np.allclose(first, again, rtol=1e-3, atol=1e-4)
    if model.output == "labels" and not is_random:
        is_random = _wavers_between(model, probes, together.argmax(1))
    seen = np.concatenate([together, first, dim])
    kind = _kind_of(seen, model.output, model.rule.is_multi_label)
    rule = fitted_rule(model.rule, kind, together.shape[1])
    height, width, channels = image.shape
    model = replace(
        model,
        framing=replace(model.framing, size=(height, width), channels=channels),
        output=kind,
        rule=rule,
        doubt=model.doubt if model.output or rule.is_multi_label else doubt_about(seen, kind),
        has_coarse_scores=not _have_all_digits(together).any(),
        has_one_output=together.shape[1] == 1,
        is_random=is_random,
        seconds=seconds,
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


def _takes_one_image(model: Model, image: Pixels, likely_classes: Classes | None) -> bool:
    """A call such as `view(1, -1)` makes a model fail on any larger batch."""
    try:
        _with_output_chosen(model, image, likely_classes)
    except ModelError:
        return False
    return True


def _one_at_a_time(model: Model) -> Model:
    if hasattr(model.backend, "one_at_a_time"):
        return replace(model, backend=model.backend.one_at_a_time())
    return replace(model, backoff=Backoff(1))


def _with_output_chosen(
    model: Model, probes: Pixels, likely_classes: Classes | None
) -> tuple[Model, Floats]:
    outputs, count, name = model.outputs(probes), len(probes), model.output_name
    if name is None:
        require_classifier(outputs, count)
    if name is None and model.output == "labels":
        name = choose_answers(outputs, count)
    elif name is None:
        name = choose_output(outputs, count, model.classes)
    elif name not in outputs:
        known = ", ".join(filter(None, outputs)) or "one, which has no name"
        raise InputError(f"it has no output {name!r} for --output-name, only {known}")
    provenance = replace(model.provenance, output_name=name if len(outputs) > 1 else None)
    model = replace(model, output_name=name, provenance=provenance)
    if model.output is None and are_plainly_answers(outputs[name], count):
        model = replace(model, output="labels")
    if model.output != "labels":
        return model, scores_in(outputs, name, count)
    classes = model.classes or classes_of(outputs[name], count, likely_classes)
    try:
        return replace(model, classes=classes), one_hot(outputs, name, count, classes)
    except ModelError as error:  # it took the images, so their size is not the cause
        raise InputError(str(error)) from error


def _wavers_between(model: Model, probes: Pixels, answers: Ints) -> bool:
    """A random model's answers show it only near a boundary, which halving finds."""
    if not len(others := np.flatnonzero(answers != answers[0])):
        return False

    dither = np.random.default_rng(0).uniform(-0.49, 0.49, probes[0].shape)  # for finer steps

    def answer(image: Floats) -> int:
        return int(model.raw(to_bytes(image + dither)[None]).argmax())

    near, far = probes[0].astype(float), probes[others[0]].astype(float)
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        near, far = (middle, far) if answer(middle) == answers[0] else (near, middle)
    return any(answer(near) != answers[0] or answer(far) == answers[0] for _ in range(_REPEATS))


def _are_fine(raw: Floats, kind: OutputKind) -> bool:
    """Rounded or saturated scores can agree between two batches by chance."""
    second, first = np.sort(logits_of(raw, kind), axis=1)[:, -2:].T
    return bool(_have_all_digits(raw).all() and (first - second < UNDERFLOW_DEPTH).all())


def _have_all_digits(raw: Floats) -> NDArray[np.bool_]:
    """For each row: whether it is neither rounded to a few decimals nor in half precision."""
    low_bits = raw.astype(np.float32).view(np.uint32) & 0x1FFF  # those that half precision lacks
    with np.errstate(invalid="ignore"):  # a log-probability may be minus infinity
        is_fine = (low_bits != 0) & (np.abs(raw - raw.round(3)) > 1e-7 * np.abs(raw))
    return np.asarray(is_fine.any(axis=1))


def _kind_of(raw: Floats, stated: OutputKind | None, is_multi_label: bool) -> OutputKind:
    detected = detect_kind(raw, is_multi_label)
    if stated is not None:
        return "sigmoids" if (stated, detected) == ("probabilities", "sigmoids") else stated
    if raw.shape[1] == 1 and raw.min() >= 0 and raw.max() > 1 and (raw == np.rint(raw)).all():
        raise InputError(
            "it seems to return class numbers: say --output labels (output=), or else "
            "--output logits"
        )
    return detected
