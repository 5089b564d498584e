"""Shows a run's examples to other models."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.outcome import Example, Outcome
from pixelaudit.core.resize import frame
from pixelaudit.core.streams import stream
from pixelaudit.engine.evaluators import batch_of
from pixelaudit.engine.identity import identity_of
from pixelaudit.engine.verify import Judge, fastest_judge
from pixelaudit.metrics.likeness import ruin, ssim
from pixelaudit.metrics.transfer import Trial
from pixelaudit.models import Model
from pixelaudit.models.calibration import calibrate
from pixelaudit.store import AttackRecord, RunInfo, RunReader


def fit_target(model: Model, run: RunReader, batch_size: int | None = None) -> Judge:
    """Calibrate a model on the run's images, and refuse it unless it has the run's classes."""
    grey = np.full(run.info.size, 128, np.uint8)
    image = next((run.picture(p) for (p,) in run.rows("SELECT clean_path FROM examples")), grey)
    model = calibrate(model, image, image.shape[2])
    assert model.classes is not None
    _require_same_classes(model.name, model.classes, run.info)
    image = frame(image, model.framing)
    return fastest_judge(model, image, batch_size or batch_of(image, 2**17, least=8))


def _require_same_classes(name: str, classes: Classes, info: RunInfo) -> None:
    start = f"{name} and {info.model} have different classes"
    if classes.count != info.classes:
        raise InputError(f"{start}: {classes.count} against {info.classes}")
    for index, theirs in enumerate(info.class_names if classes.names else ()):
        if not classes.is_called(index, theirs):
            raise InputError(
                f"{start}: class {index} is {classes.name(index)!r} against {theirs!r}"
            )


def measure(
    run: RunReader,
    attack: AttackRecord,
    judges: Sequence[Judge],
    answers: Sequence[dict[bytes, int]],
    on_progress: Callable[[int], None],
) -> list[list[Trial]]:
    """For each judge. There is one example for each image, so that the trials are independent.

    `answers` remembers each judge's: a clean image is shared by all attacks.
    """
    trials: list[list[Trial]] = [[] for _ in judges]
    fooled = (outcome for outcome in run.outcomes(attack.text) if outcome.examples)
    while block := list(islice(fooled, max(judge.batch_size for judge in judges))):
        facts = [_facts(outcome, attack) for outcome in block]
        shown = [image for outcome in block for image in _three(outcome, attack, run.info.seed)]
        for judge, known, own in zip(judges, answers, trials, strict=True):
            classes = np.reshape(_predict(judge, shown, known), (-1, 3)).tolist()
            own += [Trial(*a, *b) for a, b in zip(facts, classes, strict=True)]
        on_progress(len(block))
    return trials


def fingerprint(model: Model, answers: dict[bytes, int]) -> str:
    """Where its weights cannot be seen, only its answers to the run's images tell it apart."""
    identity = identity_of(model)
    identity["scores"] = np.round(identity["scores"], 3).tolist()
    facts = identity, None if identity["weights digest"] else sorted(answers.items())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _facts(outcome: Outcome, attack: AttackRecord) -> tuple[Any, ...]:
    example = outcome.examples[0]
    aim = None if attack.target is None else example.prediction
    pair = example.clean, example.image
    return outcome.label, aim, example.size, ssim(*pair), ruin(*pair) is None


def _three(outcome: Outcome, attack: AttackRecord, seed: int) -> tuple[Pixels, Pixels, Pixels]:
    example = outcome.examples[0]
    rng = stream(seed, outcome.sample.digest or "", "control")
    return example.clean, example.image, noise_like(example, attack.norm == "pixels", rng)


def noise_like(example: Example, is_sparse: bool, rng: np.random.Generator) -> Pixels:
    """A few pixels keep their colours, at random places. A faint change is shuffled."""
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


def _predict(judge: Judge, shown: Sequence[Pixels], known: dict[bytes, int]) -> list[int]:
    keys = [hashlib.blake2b(image.tobytes(), digest_size=16).digest() for image in shown]
    new = {key: image for key, image in zip(keys, shown, strict=True) if key not in known}
    framed = [frame(image, judge.model.framing) for image in new.values()]
    for key, logits in zip(new, judge.logits(framed), strict=True):
        if np.isnan(logits).any():
            raise ModelError(f"{judge.model.name} returned NaN for one of the run's images")
        known[key] = int(logits.argmax())
    return [known[key] for key in keys]
