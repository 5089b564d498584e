"""What other models answer to a run's examples, to their clean images and to a noise control."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Ints, Pixels
from pixelaudit.core.errors import ModelError
from pixelaudit.core.likeness import ruin, ssim
from pixelaudit.core.outcome import Example
from pixelaudit.core.resize import frame
from pixelaudit.core.streams import stream
from pixelaudit.core.threat import Norms
from pixelaudit.core.upload import decode
from pixelaudit.engine.identity import identity_of
from pixelaudit.metrics.rates import Rate
from pixelaudit.models import Model
from pixelaudit.oracle.confirmation import Judge
from pixelaudit.store import AttackRecord, RunReader


def answers_to(
    run: RunReader,
    attack: AttackRecord,
    judges: Sequence[Judge],
    answers: Sequence[dict[bytes, int]],
    on_progress: Callable[[int], None],
) -> list[dict[str, Any]]:
    """For each judge, the figures of a `Pair`. Each image has one example, so they are independent.

    `answers` remembers each judge's: a clean image is shared by all attacks.
    """
    labels, aims, is_natural, similarities, norms = [], [], [], [], []
    predictions: list[list[int]] = [[] for _ in judges]
    fooled = (outcome for outcome in run.outcomes(attack.text) if outcome.examples)
    upload = attack.upload
    # Compression spreads a few pixels over many.
    is_sparse = attack.norm == "pixels" and (upload is None or upload.is_lossless)
    while block := list(islice(fooled, 1 if upload else max(j.batch_size for j in judges))):
        shown = []
        for outcome in block:
            example = outcome.examples[0]
            labels.append(outcome.label)
            aims.append(example.prediction)
            norms.append(example.size)
            similarities.append(ssim(example.clean, example.image))
            is_natural.append(ruin(example.clean, example.image) is None)
            rng = stream(run.info.seed, outcome.sample.digest or "", "control")
            if upload and not upload.is_lossless:  # the clean photo is saved in the same way
                example = replace(example, clean=decode(upload.encode(example.clean)))
            shown += [example.clean, example.image, noise_like(example, is_sparse, rng)]
        for judge, known, own in zip(judges, answers, predictions, strict=True):
            own += _predict(judge, shown, known, are_files=upload is not None)
        on_progress(len(block))

    natural = np.array(is_natural, bool)
    means = {f"mean_{norm}": _mean(getattr(n, norm) for n in norms) for norm in Norms._fields}
    means["mean_ssim"] = _mean(similarities)

    def rates(classes: Ints) -> dict[str, Rate]:
        when_clean, on_example, on_noise = classes != labels
        return {
            "transfer": Rate.of(on_example),
            "wrong_when_clean": Rate.of(when_clean),
            "noise": Rate.of(on_noise),
            "transfer_if_right": Rate.of(on_example[~when_clean]),
            "noise_if_right": Rate.of(on_noise[~when_clean]),
            "hits_target_class": Rate.of([] if attack.target is None else classes[1] == aims),
            "unnatural": Rate.of(~natural),
            "transfer_if_natural": Rate.of(on_example[natural]),
        }

    return [{**rates(np.array(own, int).reshape(-1, 3).T), **means} for own in predictions]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def fingerprint(model: Model, answers: dict[bytes, int]) -> str:
    """Where its weights cannot be seen, only its answers to the run's images tell it apart."""
    identity = identity_of(model)
    identity["scores"] = np.round(identity["scores"], 3).tolist()
    facts = identity, None if identity["weights digest"] else sorted(answers.items())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def noise_like(example: Example, is_sparse: bool, rng: np.random.Generator) -> Pixels:
    """A few pixels keep their colours, at random places. An Lp perturbation is shuffled."""
    clean, image = (a.reshape(-1, a.shape[-1]) for a in (example.clean, example.image))
    if is_sparse:
        colours, noisy = image[(clean != image).any(axis=1)], clean.copy()
        noisy[rng.choice(len(clean), len(colours), replace=False)] = colours
        return noisy.reshape(example.clean.shape)
    signs = rng.integers(2, size=clean.shape, dtype=np.int16) * 2 - 1
    change = (image.astype(np.int16) - clean)[rng.permutation(len(clean))] * signs
    # Turned round where it would leave the range, so that clipping does not shrink it.
    moved = clean + np.where((clean + change).clip(0, 255) == clean + change, change, -change)
    return np.array(moved.clip(0, 255), np.uint8).reshape(example.clean.shape)


def _predict(
    judge: Judge, shown: Sequence[Pixels], known: dict[bytes, int], are_files: bool
) -> list[int]:
    framing = judge.model.framing
    shown = [frame(image, framing.for_files) for image in shown] if are_files else shown
    keys = [hashlib.blake2b(image.tobytes(), digest_size=16).digest() for image in shown]
    new = {key: image for key, image in zip(keys, shown, strict=True) if key not in known}
    framed = [frame(image, framing.for_inputs) for image in new.values()]
    for key, logits in zip(new, judge.logits(framed), strict=True):
        if np.isnan(logits).any():
            raise ModelError(f"{judge.model.name} returned NaN for one of the run's images")
        known[key] = judge.model.rule.best(logits)
    return [known[key] for key in keys]
