"""What transfer and defend start from: models fitted to a run, and examples at full strength."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pixelaudit.api.audit import audit
from pixelaudit.api.defended import defended
from pixelaudit.api.result import Result
from pixelaudit.attacks import Attack, parse
from pixelaudit.core.arrays import Pixels, images_within
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError
from pixelaudit.core.files import slug
from pixelaudit.core.outcome import Status
from pixelaudit.core.resize import frame
from pixelaudit.data import Dataset
from pixelaudit.engine.identity import changes, first_example_that_differs, identity_of
from pixelaudit.engine.resume import with_stored_names
from pixelaudit.models import Model, as_model, load_model
from pixelaudit.models.calibration import calibrate
from pixelaudit.models.sources import URLS
from pixelaudit.oracle.confirmation import Judge, fastest_judge
from pixelaudit.store import RunInfo, RunReader
from pixelaudit.store.folder import sole_writer
from pixelaudit.store.writer import RunWriter

# The run that holds an attack's examples, and what the attack is called there.
Examples = tuple[Result, str]


def fit_target(model: Model, run: RunReader, batch_size: int | None = None) -> Judge:
    """Calibrate a model on the run's images, and refuse it unless it has the run's classes."""
    if run.info.is_multi_label:
        raise InputError(
            f"this study needs one class for each image, and {run.info.model} gives several labels"
        )
    [image] = some_images(run, 1)
    classes = Classes(run.info.classes, tuple(run.info.class_names))
    model = calibrate(model, image, image.shape[2], classes)
    assert model.classes is not None
    model.require_one_class("this study")
    _require_same_classes(model.name, model.classes, run.info)
    image = frame(image, model.framing)
    return fastest_judge(model, image, batch_size or images_within(2**17, image.shape, least=8))


def _require_same_classes(name: str, classes: Classes, info: RunInfo) -> None:
    start = f"{name} and {info.model} have different classes"
    if classes.count != info.classes:
        raise InputError(f"{start}: {classes.count} against {info.classes}")
    for index, theirs in enumerate(info.class_names if classes.names else ()):
        if not classes.is_called(index, theirs):
            raise InputError(
                f"{start}: class {index} is {classes.name(index)!r} against {theirs!r}"
            )


def some_images(run: RunReader, limit: int) -> list[Pixels]:
    return run.some_clean_images(limit) or [np.full(run.info.size, 128, np.uint8)]


def stored_dataset(
    run: RunReader, names: list[str], paths: list[str], labels: Sequence[int | None],
    are_photos: bool = False,
) -> Dataset:  # fmt: skip
    read = run.photo if are_photos else run.picture
    return Dataset(
        run.info.data, names, lambda index: read(paths[index]), run.info.size[2],
        np.array(labels), has_model_indices=True,
    )  # fmt: skip


def source_judge(result: Result, given: Any = None, device: str = "auto") -> Judge:
    """The run's own model: as given, as the result holds it, or loaded as the run names it."""
    store = result.store
    model = as_model(given) if given is not None else result.model or _load_again(store, device)
    if model.defence is None:
        model = defended(model, *store.info.model_settings.get("defences", ()))
    judge = fit_target(with_stored_names(model, store), store)
    if path := first_example_that_differs(judge.model, store):
        raise InputError(
            f"{model.name} is not the model of this run: it answers otherwise on {path}. "
            "Check its weights, mean and std"
        )
    stored = store.info.identity if given is None else {}
    if stored and (changed := changes(stored, stored | identity_of(judge.model))):
        raise InputError(
            f"{model.name} has changed since the run, which had {', '.join(changed)}: "
            "give it as it was (--model)"
        )
    return judge


def stops_early(text: str) -> bool:
    """An attack that is the user's own cannot be read back, and is taken to stop early."""
    try:
        attack = parse(text)
    except InputError:
        return True
    return attack.at_full_strength() is not attack


def at_full_strength(result: Result, attack: Attack, model: Model, progress: bool) -> Examples:
    """An attack that stops at its first success leaves examples far inside its limit.

    It is run again on the images that it fooled, without that stop. The new run is kept inside the
    old one, so that this is done once.
    """
    store, strong = result.store, attack.at_full_strength()
    if store.attacks_called(strong):
        return result, str(strong)
    if not (fooled := store.examples(str(attack))):
        return result, str(attack)
    names, paths = [str(e.sample) for e in fooled], [e.clean_path for e in fooled]
    data = stored_dataset(store, names, paths, [e.label for e in fooled], bool(attack.file))
    model = model if attack.file else model.for_inputs
    number = 1 + [record.text for record in store.attacks].index(str(attack))
    folder = store.folder / "full-strength" / f"{number}-{slug(str(attack))}"
    options: dict[str, Any] = {"seed": store.info.seed, "allow_chance": True, "progress": progress}
    options["region"] = store.info.arguments.get("region")
    if attack.target == "given":
        options["targets"] = replace(data, labels=np.array([e.prediction for e in fooled]))
    fresh = None
    if os.access(store.folder, os.W_OK):
        with suppress(InputError):  # the folder may be from another form of the same model
            fresh = audit(model, data, attacks=strong, out=folder, **options)
    fresh = fresh or audit(model, data, attacks=strong, **options)
    _keep_earlier_examples(fresh.store, store, str(attack))
    return fresh, str(strong)


def _keep_earlier_examples(fresh: RunReader, earlier: RunReader, attack: str) -> None:
    """The new search can miss an image that luck, or a later round of the whole run, had fooled."""
    missed = [
        replace(new, status=old.status, reason=old.reason, examples=old.examples)
        for new in fresh.outcomes()
        if new.status in (Status.NOT_FOUND, Status.INCONCLUSIVE)
        for old in earlier.outcomes(attack, int(new.name))
    ]
    if missed:
        with sole_writer(fresh.folder), closing(RunWriter(fresh.folder)) as writer:
            writer.begin([], {})
            writer.add(missed, {})


def _load_again(store: RunReader, device: str) -> Model:
    options = dict(store.info.model_source)
    source = options.pop("source", None)
    if source is None:
        raise InputError(
            f"{store.folder} does not say where {store.info.model} is: give it (--model)"
        )
    file = Path(source.rpartition(":")[0])
    # A run from someone else must not bring the code that is run, or say where a token goes.
    if source.startswith(tuple(URLS)):
        raise InputError("a run does not keep its server's address: give it (--model)")
    if file.suffix == ".py" and (file.resolve() != file or file.is_relative_to(store.folder)):
        raise InputError(f"{source} could have come with the run: to use it, give it (--model)")
    options.pop("trust", None)  # only the user can give that
    return load_model(source, **options, device=device)
