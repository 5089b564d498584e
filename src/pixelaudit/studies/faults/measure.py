"""`faults`: counts how often sensor faults change the answer, and keeps the counts with a run."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from pixelaudit.api.result import Result
from pixelaudit.attacks import Attack, Corners, Random
from pixelaudit.core.errors import InputError, ModelError, require_whole
from pixelaudit.core.files import refuse_used_folder
from pixelaudit.core.scratch import Scratch
from pixelaudit.core.text import counted
from pixelaudit.data import open_data
from pixelaudit.engine import resume
from pixelaudit.engine.check import checked
from pixelaudit.engine.identity import identity_of
from pixelaudit.engine.plan import Config, make_plan
from pixelaudit.engine.prepare import Setup, prepare
from pixelaudit.engine.record import run_info
from pixelaudit.models import as_model
from pixelaudit.oracle.access import Access, AccessOptions, Evaluator
from pixelaudit.oracle.failures import ModelDownError
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.report.wording import model_in_words
from pixelaudit.store import RunInfo, RunReader
from pixelaudit.store.folder import sole_writer
from pixelaudit.store.writer import create_run
from pixelaudit.studies.faults.counts import NO_FAULT, Job, Measurement, keep, stored_measurements
from pixelaudit.studies.faults.gate import Ceiling
from pixelaudit.studies.faults.kinds import USUAL, Fault, parse_faults
from pixelaudit.studies.faults.result import FaultRates
from pixelaudit.studies.faults.tally import Tally, original_shape
from pixelaudit.studies.faults.trials import FaultTrials, Trials

_MOST_TRIALS = 10**6
_SECONDS_BETWEEN_SAVES = 60
_ABOUT_SEARCHES = ("The model is random", "The model returns NaN", "Images were resized")
_UNLABELLED = "There are no labels, so each image's class is the model's answer without a fault."
_RANDOM = (
    "The model is random. Each trial asks it once, and is compared with the commonest of 20 "
    f"answers to the clean image. The row '{NO_FAULT}' shows how often it changes by itself."
)


def faults(
    model: Any,
    images: Any,
    labels: Any = None,
    faults: str | Sequence[str] | None = None,
    *,
    trials: Trials = None,
    seed: int = 0,
    limit: int | None = None,
    only: int | str | Sequence[int | str] = (),
    out: str | os.PathLike[str] | None = None,
    thresholds: Sequence[str | float] = (),
    bits: int | None = None,
    window: tuple[float, float] | str | None = None,
    evaluator: Evaluator = "auto",
    batch_size: int | None = None,
    allow_chance: bool = False,
    progress: bool = True,
) -> FaultRates:
    """Measure the chance that a random sensor fault changes a right answer.

    A fault is `hot`, `dead` or `stuck`, with `pixels`, `rows` or `columns`: "dead:rows=1". With
    `on=original` it lies on the image before any resizing. `trials` is for each image and fault.
    By default every placement is tried where that is affordable, and "all" insists on it.

    The counts are kept in `out`: a new folder, or a run of the same model. The same call goes on
    from what is stored there. `thresholds` are those meant for `shortfalls`, so that a wrong one
    is refused before the work. The other arguments are those of `audit`.
    """
    chosen, trials = parse_faults(USUAL if faults is None else faults), _checked_trials(trials)
    ceilings = [Ceiling.parse(text, list(map(str, chosen))) for text in thresholds]
    options = AccessOptions(evaluator, batch_size=batch_size)
    seed = require_whole("seed", seed, least=0)
    limit = None if limit is None else require_whole("limit", limit)
    scratch = Scratch() if out is None else None
    folder = Path(scratch.name if scratch else out or "").expanduser()

    with ExitStack() as stack:
        stored = resume.stored_run(folder, stack, "nothing shows that it is of this model")
        dataset = open_data(images, labels, bits=bits, window=window)
        indices = dataset.sample(limit, seed)
        model = resume.with_stored_names(as_model(model), stored) if stored else as_model(model)
        setup = prepare(model, dataset, indices, [], only)
        shapes = {"input": setup.first.shape, "original": original_shape(setup, indices)}
        for fault in chosen:
            fault.check_fits(shapes[fault.on])
        for ceiling in ceilings:
            ceiling.label_among(setup.classes)
        if stored:
            identity = stored.info.identity | identity_of(setup.model)
            resume.require_same_job(stored, setup.model, identity)
        setup = checked(setup, indices, allow_chance)
        indices = setup.sample(limit, seed, ()) if setup.only else indices
        config = Config(setup.model, setup.first, _stand_ins(chosen), options=options, seed=seed)
        access = _access(config)
        identity = {} if scratch else resume.job_identity(setup, config)
        rest = {"limit": limit, "allow_chance": allow_chance, **vars(options)}
        plan = make_plan(config, access)
        info = run_info(setup, plan, rest, images=len(indices), seed=seed, identity=identity)
        if stored is None:
            stack.enter_context(sole_writer(folder))
            refuse_used_folder(folder)  # of two commands that start at once, the slower is refused
            create_run(folder, replace(info, seconds=0))
        run = Result(folder, scratch, setup.model)
        names = ([NO_FAULT] if setup.model.is_random else []) + list(map(str, chosen))
        job = Job(names, len(indices), trials, seed, access.evaluator, list(setup.only))
        empty = Measurement(job, info.data, list(shapes["original"]), _notes(setup))
        tally = Tally(setup, access, FaultTrials(access, trials, seed), chosen, shapes)
        for line in _opening(tally, info):
            ProgressDisplay(0, progress).say(line)
        with access.evaluating(), access.autograd_mode(config.attacks[0]):
            return FaultRates(_measure(tally, empty, indices, run.store, progress), info, run)


def _measure(
    tally: Tally, empty: Measurement, indices: Sequence[int], run: RunReader, progress: bool
) -> Measurement:
    """What is done is stored now and then, and when it ends, however that happens."""
    earlier = stored_measurements(run)
    found = next((m for m in earlier if m.job == empty.job and tally.can_go_on(m, indices)), empty)
    earlier, saved = [m for m in earlier if m is not found], time.monotonic()
    try:
        with ProgressDisplay(len(indices), progress, len(found.images), "images") as display:
            if found.images:
                display.say(f"Resuming: {len(found.images):,} of {len(indices):,} are stored.")
            for index in indices[len(found.images) :]:
                found = tally.with_image(found, index)
                display.advance(1)
                if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                    keep(run, found, earlier)
                    saved = time.monotonic()
    except ModelDownError as error:
        raise ModelError(str(error)) from error
    finally:
        problems = keep(run, found, earlier) if found.images else []
    return replace(found, notes=[*found.notes, *problems])


def _checked_trials(trials: Trials) -> Trials:
    if trials is None or trials == "all":
        return trials
    if not isinstance(trials, Integral) or not 1 <= trials <= _MOST_TRIALS:
        raise InputError(
            f"trials must be all, or a whole number from 1 to {_MOST_TRIALS:,}, not {trials!r}"
        )
    return int(trials)


def _stand_ins(chosen: Sequence[Fault]) -> list[Attack]:
    """Attacks that make the same kinds of edit, by which `Access` chooses its evaluator."""
    return list({Corners() if f.suits_the_cone else Random(pixels=2) for f in chosen})


def _access(config: Config) -> Access:
    """Counts need full precision, and a converted model would lose its randomness or its batch."""
    model, options = config.model, replace(config.options, precision="float32")
    if options.evaluator == "auto" and (model.is_random or model.asks_alone):
        options = replace(options, evaluator="dense")
    return Access(model, config.first, config.attacks, options)


def _notes(setup: Setup) -> list[str]:
    """Some of an audit's notes are about its searches, and do not hold here."""
    notes = [note for note in setup.notes if not note.startswith(_ABOUT_SEARCHES)]
    notes += [_RANDOM] if setup.model.is_random else []
    return notes if setup.dataset.has_labels else [*notes, _UNLABELLED]


def _opening(tally: Tally, info: RunInfo) -> Iterator[str]:
    queries = info.images * tally.trials_per_image
    yield (
        f"Trying {', '.join(map(str, tally.faults))} on {counted(info.images, 'image')}: "
        f"about {queries:,} queries."
    )
    yield model_in_words(info)
    yield f"Evaluator: {info.evaluator}, in {info.precision} ({info.evaluator_reason})."
