"""Whether a command goes on with the run in its folder, and from where."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from pixelaudit.attacks import Attack, parse
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError
from pixelaudit.core.files import refuse_used_folder
from pixelaudit.core.streams import image_digest
from pixelaudit.data import Dataset
from pixelaudit.engine.identity import (
    OTHER_SCORES,
    answers_as_stored,
    changes,
    first_example_that_differs,
    identity_of,
)
from pixelaudit.engine.plan import Config
from pixelaudit.engine.prepare import Setup
from pixelaudit.engine.subjects import read_item
from pixelaudit.models import Model
from pixelaudit.store import RunReader
from pixelaudit.store.folder import holds_run, sole_writer

_SCORED_AGAIN = 8


def stored_run(folder: Path, stack: ExitStack, if_unknown: str) -> RunReader | None:
    """The run to go on with, locked until the stack closes.

    `if_unknown` says what follows for a run that does not record its weights.
    """
    if not holds_run(folder):
        refuse_used_folder(folder)
        return None
    stack.enter_context(sole_writer(folder))
    if not (run := RunReader(folder)).info.identity:
        raise InputError(
            f"the run in {folder} does not record its weights, so {if_unknown}: "
            "choose another --out"
        )
    return run


def job_identity(setup: Setup, config: Config) -> dict[str, Any]:
    """All that a run's outcomes depend on, besides its images and attacks."""
    return identity_of(setup.model) | {
        "labels": "given" if setup.dataset.has_labels else "predicted",
        "only": setup.only or None,
        "region": config.options.region,
        "seed": config.seed,
        "evaluator": config.options.evaluator,
        "precision": config.options.precision,
        "judge": config.service and config.service.name,
        "judge's code digest": config.service and dict(config.service.code),
    }


def require_same_job(run: RunReader, model: Model, identity: Mapping[str, Any]) -> None:
    # Before its first attack, a run has no scope of its own.
    scope = {} if run.attacks else {name: identity.get(name) for name in ("only", "region")}
    changed = changes(run.info.identity | scope, identity)
    if not changed and first_example_that_differs(model, run):
        changed = [OTHER_SCORES]
    if changed:
        raise _refusal(run, f"was begun with {', '.join(changed)}")


def has_had_check(run: RunReader, images: int) -> bool:
    """Whether it is finished, and passed the present check on these very images."""
    return "code" in run.info.identity and not run.info.is_partial and images == run.info.images


def with_stored_names(model: Model, run: RunReader) -> Model:
    """The run's class names may have come from an option or from the data."""
    if not run.info.class_names or (model.classes and model.classes.names):
        return model
    return replace(model, classes=Classes(run.info.classes, tuple(run.info.class_names)))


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
    for sample in run.samples():
        number, name = sample.index, sample.name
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
    for turn, stored in enumerate(run.samples()):
        item, name = read_item(setup, places[stored.index]), stored.name
        if item.clean is not None and image_digest(item.clean) != stored.digest:
            raise _refusal(run, f"was begun with other image content, first in image {name}")
        is_same = all(stored.details.get(k) == value for k, value in item.sample.details.items())
        if item.sample.label not in (None, stored.label) or not is_same:
            raise _refusal(run, f"was begun with other labels or targets, first for image {name}")
        image = item.clean if turn % step == 0 else None
        if image is not None and not answers_as_stored(setup.model, image, stored):
            raise _refusal(run, f"was begun with {OTHER_SCORES}")
        advance(1)


def _refusal(run: RunReader, problem: str) -> InputError:
    return InputError(f"the run in {run.folder} {problem}: choose another --out")
