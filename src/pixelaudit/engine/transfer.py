"""Shows a run's examples to other models."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from pixelaudit.analysis.likeness import ruin, ssim
from pixelaudit.analysis.transfer import Pair, Trial
from pixelaudit.core.arrays import Pixels
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.outcome import Example, Outcome
from pixelaudit.core.resize import frame
from pixelaudit.core.streams import stream
from pixelaudit.engine.evaluators import batch_of
from pixelaudit.engine.prepare import calibrate
from pixelaudit.engine.probes import cloudy_image
from pixelaudit.engine.verify import Judge, fastest_judge
from pixelaudit.models import Model
from pixelaudit.store import AttackRecord, RunInfo, RunReader

_UNSPENT = """
SELECT count(*) FROM outcomes WHERE attack = ? AND status = 'fooled' AND queries + gradients < ?
"""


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
    run: RunReader, judges: Sequence[Judge], on_progress: Callable[[int], None]
) -> Iterator[Pair]:
    """One example for each image and attack, so that the trials are independent."""
    # A clean image is shared by all attacks, and an example often by several budgets.
    answers: list[dict[tuple[int, int], int]] = [{} for _ in judges]
    fingerprints = [_fingerprint(judge.model) for judge in judges]
    block_size = max(judge.batch_size for judge in judges)
    for number, attack in enumerate(run.attacks, start=1):
        [(unspent,)] = run.rows(_UNSPENT, number, attack.queries)
        trials: dict[int, list[Trial]] = defaultdict(list)
        fooled = (outcome for outcome in run.outcomes(attack.text) if outcome.examples)
        while block := list(islice(fooled, block_size)):
            facts = [_facts(outcome, attack) for outcome in block]
            shown = [(o.index, image) for o in block for image in _three(o, attack, run.info.seed)]
            for place, judge in enumerate(judges):
                classes = np.reshape(_predict(judge, shown, answers[place]), (-1, 3)).tolist()
                trials[place] += [Trial(*a, *b) for a, b in zip(facts, classes, strict=True)]
            on_progress(len(block))
        for place, judge in enumerate(judges):
            yield Pair.of(
                trials[place],
                source=run.info.model,
                attack=attack.text,
                target=judge.model.name,
                target_settings=dict(judge.model.settings),
                target_fingerprint=fingerprints[place],
                stopped_early=attack.eps is not None and bool(unspent),
            )


def _fingerprint(model: Model) -> str:
    framing = model.framing
    probe = cloudy_image((*(framing.size or ()), framing.channels or 3), np.random.default_rng(0))
    facts = (
        framing,
        model.defence and str(model.defence),
        model.logits(probe[None]).round(3).tolist(),
    )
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


def _predict(
    judge: Judge, shown: Sequence[tuple[int, Pixels]], known: dict[tuple[int, int], int]
) -> list[int]:
    keys = [(index, hash(image.tobytes())) for index, image in shown]
    new = {key: image for key, (_, image) in zip(keys, shown, strict=True) if key not in known}
    framed = [frame(image, judge.model.framing) for image in new.values()]
    for key, logits in zip(new, judge.logits(framed), strict=True):
        if np.isnan(logits).any():
            raise ModelError(f"{judge.model.name} returned NaN for image {key[0]}")
        known[key] = int(logits.argmax())
    return [known[key] for key in keys]
