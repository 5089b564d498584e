"""`audit`: the main job."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from pixelaudit.api.result import REPORT, Result
from pixelaudit.api.rounds import run_rounds
from pixelaudit.attacks import Attack, parse_all
from pixelaudit.attacks.suite import STANDARD, file_suite
from pixelaudit.core.errors import InputError, ModelError, require_whole
from pixelaudit.core.files import refuse_used_folder
from pixelaudit.core.region import Region
from pixelaudit.core.scratch import Scratch
from pixelaudit.core.text import counted
from pixelaudit.data import Dataset, open_data
from pixelaudit.engine import resume
from pixelaudit.engine.check import checked
from pixelaudit.engine.cluster import Cluster
from pixelaudit.engine.control import require_agreement
from pixelaudit.engine.plan import Config, Plan
from pixelaudit.engine.prepare import is_windowed, prepare
from pixelaudit.engine.record import attack_record, carried_on, run_info
from pixelaudit.engine.task import searches_per_image
from pixelaudit.engine.work_queue import WorkQueue
from pixelaudit.engine.worker import Executor, Worker
from pixelaudit.models import as_model
from pixelaudit.models.service import Predict, load_service
from pixelaudit.oracle.access import AccessOptions, Evaluator, Precision
from pixelaudit.oracle.failures import ModelDownError
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.report.wording import model_in_words
from pixelaudit.store import RunInfo, RunReader
from pixelaudit.store.folder import holds_run, sole_writer
from pixelaudit.store.writer import RunWriter, create_run

Attacks: TypeAlias = str | Attack | Sequence[str | Attack]


def audit(
    model: Any,
    images: Any,
    labels: Any = None,
    attacks: Attacks = "pixel",
    *,
    seed: int = 0,
    limit: int | None = None,
    only: int | str | Sequence[int | str] = (),
    targets: Any = None,
    region: str | Sequence[int] | None = None,
    out: str | os.PathLike[str] | None = None,
    first_label: int | None = None,
    bits: int | None = None,
    window: tuple[float, float] | str | None = None,
    evaluator: Evaluator = "auto",
    precision: Precision = "auto",
    batch_size: int | None = None,
    allow_chance: bool = False,
    judge: str | Predict | None = None,
    ray: str | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Result:
    """Attack each image with each attack, and return the confirmed outcomes.

    `model` comes from `load_model`, or is anything that it takes. `images` is a uint8 array
    (N, H, W, C), a tensor, PIL images, a `Dataset`, or any path that the command takes. Without
    labels, the model's own predictions stand in. `attacks="standard"` is the command's default
    suite. `limit` takes a seeded sample across classes. `bits` or `window` gives the range of data
    that has more than 8 bits. A model that always gives one answer, or that does not agree with
    the labels, stops the run unless `allow_chance` is set.

    `only` names the classes to attack. `targets` has a class for each image, in any form that
    `labels` can take, for attacks with `target=given`. `region` is the top, left, height and width
    of all that an attack may change, in the model's input.

    An attack with `file=jpeg` or `file=png` changes the full-size photo, and its examples are files
    to upload. `judge`, a function from a file's bytes to an answer or "serve.py:predict", then has
    the last word on each.

    The run is kept in `out`; without it, only as long as the result. If `out` holds a run of the
    same job, only the work that is missing is done. `ray` is "local" or a cluster's address, where
    `workers` actors share the work: by default one for each GPU, or else for each CPU.
    """
    started = time.perf_counter()
    chosen = parse_attacks(attacks)
    options = AccessOptions(
        evaluator, precision, batch_size, None if region is None else Region.parse(region)
    )
    cluster = Cluster.asked_for(ray, workers)
    seed = require_whole("seed", seed, least=0)
    limit = None if limit is None else require_whole("limit", limit)
    service = None if judge is None else load_service(judge)
    scratch = Scratch() if out is None else None
    folder = Path(scratch.name if scratch else out or "").expanduser()

    with _reporting(folder, is_kept=scratch is None), ExitStack() as stack:
        stored = resume.stored_run(folder, stack, "it can be read but not resumed")
        dataset = open_data(images, labels, bits=bits, window=window, first_label=first_label)
        places = resume.find_places(stored, dataset, limit, seed) if stored else {}
        indices = dataset.sample(limit, seed, including=list(places.values()))
        model = resume.with_stored_names(as_model(model), stored) if stored else as_model(model)
        wanted = [*(resume.stored_attacks(stored, chosen) if stored else []), *chosen]
        if targets is not None and not isinstance(targets, Dataset):
            targets = open_data(images, targets, bits=bits, window=window, first_label=first_label)
        setup = prepare(model, dataset, indices, wanted, only, targets, options.region)
        # The check looks at every class, since one alone cannot show that two are swapped.
        surveyed = indices
        indices = setup.sample(limit, seed, list(places.values())) if setup.only else indices
        with_suite = STANDARD in _listed(attacks)
        with_files = with_suite and (setup.is_resized or bool(service)) and not is_windowed(dataset)
        service = service and replace(service, classes=setup.classes, rule=setup.model.rule)
        config = Config(
            setup.model, setup.first, wanted, with_suite, options, seed, progress, with_files,
            service,
        )  # fmt: skip
        identity = {} if scratch else resume.job_identity(setup, config)
        if stored:
            resume.require_same_job(stored, setup.model, identity)
            with ProgressDisplay(len(places), progress, what="stored images checked") as display:
                resume.require_same_images(stored, setup, places, display.advance)
            allow_chance |= bool(stored.info.arguments.get("allow_chance"))
        if needs_check := not (stored and resume.has_had_check(stored, len(indices))):
            setup = checked(setup, surveyed, allow_chance)
        if service:
            on_files = [*wanted, *file_suite()] if with_files else wanted
            uploads = [attack.upload for attack in on_files if attack.upload]
            if not uploads:
                raise InputError(
                    "a judge takes files, and no attack makes any: add file=jpeg to one"
                )
            require_agreement(service, setup, indices, uploads[0], allow_chance)
        executor: Executor = (
            stack.enter_context(cluster.executor(config)) if cluster else Worker(config)
        )
        rest = {"limit": limit, "allow_chance": allow_chance, **vars(options)}
        rest |= {
            "only": list(setup.only) or None,
            "targets": targets and targets.paths.get("labels"),
        }
        rest |= {"judge": service.source or service.name} if service else {}
        info = run_info(
            setup, executor.plan, rest, images=len(indices), seed=seed, identity=identity,
            judge=service and service.name,
        )  # fmt: skip
        if stored is None:
            stack.enter_context(sole_writer(folder))
            refuse_used_folder(folder)  # of two runs that start at once, the slower is refused
            create_run(folder, info)
        writer = stack.enter_context(closing(RunWriter(folder)))
        records = [attack_record(a, executor.plan) for a in executor.plan.attacks]
        news = carried_on(stored, info, len(records), needs_check) if stored else {}
        writer.begin(records, places, **news)
        run = RunReader(folder)
        queue = WorkQueue(setup, indices, executor.plan, run)
        for line in _opening(executor.plan, info, queue):
            ProgressDisplay(0, progress).say(line)
        run_rounds(executor, queue, writer, run, progress, since=started - run.info.spent)
    return Result(folder, scratch, setup.model)


def parse_attacks(attacks: Attacks) -> list[Attack]:
    """All but the standard suite, which depends on the model."""
    if not _listed(attacks):
        raise InputError("no attack was given")
    return [attack for text in _listed(attacks) if text != STANDARD for attack in parse_all(text)]


def _listed(attacks: Attacks) -> Sequence[str | Attack]:
    return [attacks] if isinstance(attacks, str | Attack) else attacks


@contextmanager
def _reporting(folder: Path, is_kept: bool) -> Iterator[None]:
    """A run that is cut short leaves a report of what is done, and no report is left stale."""
    is_due = False
    try:
        yield
        is_due = (folder / REPORT).exists()
    except ModelDownError as error:
        is_due = True
        raise ModelError(str(error)) from error
    except KeyboardInterrupt:
        is_due = True
        raise
    finally:
        if is_kept and is_due and holds_run(folder):
            with suppress(InputError):
                Result(folder).report()


def _opening(plan: Plan, info: RunInfo, queue: WorkQueue) -> Iterator[str]:
    attacks, caps = plan.attacks, {attack: plan.caps[str(attack)] for attack in plan.attacks}
    yield (
        f"Auditing {counted(info.images, 'image')} with {', '.join(map(str, attacks))}: "
        f"at most {cost_in_words(caps, info.images, info.classes)}."
    )
    if queue.done:
        yield f"Resuming: {queue.done:,} of {counted(queue.total, 'outcome')} are stored."
    yield model_in_words(info)
    yield f"Evaluator: {info.evaluator}, in {info.precision} ({info.evaluator_reason})."
    yield from info.notes


def cost_in_words(caps: dict[Attack, int], images: int, classes: int) -> str:
    totals: Counter[str] = Counter()
    for attack, cap in caps.items():
        # Most of an escalating attack's worst case is in stages that take no gradients.
        unit = "gradient passes" if attack.counts_gradients and not attack.escalates else "queries"
        totals[unit] += images * cap * searches_per_image(attack, classes)
    return " and ".join(f"{total:,} {unit}" for unit, total in totals.items())
