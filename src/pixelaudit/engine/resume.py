"""Whether a command goes on with the run in its folder, and from where."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pixelaudit.attacks import Attack, parse
from pixelaudit.core.differences import differences
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.goal import UNDERFLOW_DEPTH, softmax
from pixelaudit.core.streams import image_digest
from pixelaudit.data import Dataset
from pixelaudit.engine.plan import Brief
from pixelaudit.engine.prepare import Setup
from pixelaudit.engine.probes import cloudy_image
from pixelaudit.engine.subjects import read_item
from pixelaudit.store import RunReader

# These say where the model is, and not what it computes.
_PLACES = ("device", "weights")
# Of the largest logit. Another machine's rounding stays well within it.
_TOLERANCE = 2e-3
_JUDGED = """
SELECT id, name, label, digest, prediction, confidence FROM samples
WHERE digest IS NOT NULL ORDER BY id
"""
_SCORED_AGAIN, _CONFIDENCE_TOLERANCE = 8, 0.02
_OTHER_SCORES = "a model that gives other scores (other weights, preprocessing or code)"


def identity_of(setup: Setup, brief: Brief) -> dict[str, Any]:
    """All that a run's outcomes depend on, besides its images and attacks."""
    model, names = setup.model, repr(setup.classes.names).encode("utf-8", "backslashreplace")
    weights_digest: Callable[[], str | None] = getattr(
        model.backend, "weights_digest", lambda: None
    )
    return {
        "weights digest": weights_digest(),
        **{name: value for name, value in model.settings.items() if name not in _PLACES},
        "size": "x".join(map(str, setup.first.shape)),
        "resizing digest": repr(model.framing),
        "classes": setup.classes.count,
        "class names digest": hashlib.sha256(names).hexdigest() if setup.classes.names else None,
        "output": model.output,
        "labels": "predicted" if setup.label_of is None else "given",
        "seed": brief.seed,
        "evaluator": brief.options.evaluator,
        "precision": brief.options.precision,
        "scores": None if model.is_random else _scores(setup),
    }


def _scores(setup: Setup) -> list[float]:
    """For two synthetic images. They show a change in code, or in weights that cannot be seen."""
    rng, shape = np.random.default_rng(0), setup.first.shape
    images = [cloudy_image(shape, rng), rng.integers(256, size=shape, dtype=np.uint8)]
    logits = np.nan_to_num(setup.model.logits(np.stack(images)), posinf=0, neginf=0)
    scores: list[float] = (
        logits.clip(logits.max(1, keepdims=True) - UNDERFLOW_DEPTH).ravel().tolist()
    )
    return scores


def require_same_job(run: RunReader, identity: Mapping[str, Any]) -> None:
    then, now = dict(run.info.identity), dict(identity)
    old, new = then.pop("scores"), now.pop("scores")
    if now["size"] != then["size"]:
        del then["resizing digest"], now["resizing digest"]
    if None in (then["class names digest"], now["class names digest"]):
        del then["class names digest"], now["class names digest"]
    changed = differences(then, now)
    if not changed and old and new and not np.allclose(old, new, 0, _TOLERANCE * np.abs(old).max()):
        changed = [_OTHER_SCORES]
    if changed:
        raise _refusal(run, f"was begun with {', '.join(changed)}")


def stored_attacks(run: RunReader, given: Sequence[Attack]) -> list[Attack]:
    known = {str(attack): attack for attack in given}
    try:
        return [known.get(record.text) or parse(record.text) for record in run.attacks]
    except InputError as error:
        raise _refusal(run, f"holds an attack that must be given again ({error})") from error


def find_places(run: RunReader, dataset: Dataset, limit: int | None, seed: int) -> dict[int, int]:
    """Where each of the run's images is now. Adding a file to a folder moves those after it."""
    by_name = defaultdict(list)
    for index in reversed(range(len(dataset))):
        by_name[dataset.names[index]].append(index)
    places = {}
    for number, name, *_ in run.rows(_JUDGED):
        if not (candidates := by_name[name]):
            raise _refusal(run, f"holds the image {name}, which {dataset.source} lacks")
        places[number] = number if number in candidates else candidates[-1]
        candidates.remove(places[number])
    # Within a smaller sample, the images that happened to come first would be no random ones.
    if limit and limit < run.info.images and set(places.values()) - {*dataset.sample(limit, seed)}:
        raise _refusal(run, f"was begun with {run.info.images:,} images (now a limit of {limit:,})")
    return places


def require_same_images(
    run: RunReader, setup: Setup, places: Mapping[int, int], advance: Callable[[int], None]
) -> None:
    """One that cannot be read just now keeps its outcomes. A few are scored again."""
    step = len(places) // _SCORED_AGAIN + 1
    for turn, (number, name, label, digest, prediction, confidence) in enumerate(run.rows(_JUDGED)):
        item = read_item(setup, places[number])
        if item.clean is not None and image_digest(item.clean) != digest:
            raise _refusal(run, f"was begun with other image content, first in image {name}")
        if item.sample.label not in (None, label):
            raise _refusal(run, f"was begun with other labels, first for image {name}")
        if turn % step == 0 and item.clean is not None and not setup.model.is_random:
            with suppress(ModelError):
                now = softmax(setup.model.logits(item.clean[None])[0])[prediction]
                if abs(now - confidence) > _CONFIDENCE_TOLERANCE:
                    raise _refusal(run, f"was begun with {_OTHER_SCORES}")
        advance(1)


def _refusal(run: RunReader, problem: str) -> InputError:
    return InputError(f"the run in {run.folder} {problem}: choose another --out")
