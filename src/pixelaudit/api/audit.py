"""`audit`: the main job."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pixelaudit import __version__
from pixelaudit.api.result import Result
from pixelaudit.attacks import Attack, parse
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.core.outcome import Status
from pixelaudit.data import Dataset, open_data
from pixelaudit.engine.evaluators import (
    EvaluatorChoice,
    Precision,
    Scoring,
    ScoringOptions,
    choose_scoring,
)
from pixelaudit.engine.job import searches_per_image
from pixelaudit.engine.prepare import Setup, prepare
from pixelaudit.engine.scheduler import run_rounds
from pixelaudit.engine.subjects import subjects
from pixelaudit.models import Model, load_model
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.report.wording import counted
from pixelaudit.store import AttackRecord, RunInfo, RunWriter, refuse_used_folder

DEFAULT_ATTACKS = ("pixel",)


def audit(
    model: Any,
    images: Any,
    labels: Any = None,
    attacks: str | Attack | Sequence[str | Attack] = DEFAULT_ATTACKS,
    *,
    seed: int = 0,
    limit: int | None = None,
    out: str | os.PathLike[str] | None = None,
    evaluator: EvaluatorChoice = "auto",
    precision: Precision = "auto",
    batch_size: int | None = None,
    progress: bool = True,
) -> Result:
    """Attack each image with each attack, and return the verified outcomes.

    `model` comes from `load_model`, or is anything that it takes. `images` is a uint8 array
    (N, H, W, C), or the path of an image, a folder, an `.npz` or a CIFAR-10 batch. Without
    labels, the model's own predictions stand in. `limit` takes a seeded sample across classes.
    The run is kept in `out`, a new or empty folder; without it, only as long as the result.
    """
    started = time.perf_counter()
    chosen = parse_attacks(attacks)
    options = ScoringOptions(evaluator, precision, batch_size)
    seed = require_whole("seed", seed, least=0)
    if out is not None:
        refuse_used_folder(Path(out).expanduser())
    dataset = open_data(images, labels)
    indices = dataset.sample(None if limit is None else require_whole("limit", limit), seed)
    setup = prepare(
        model if isinstance(model, Model) else load_model(model), dataset, indices, chosen
    )

    display = ProgressDisplay(len(indices) * len(chosen), progress)
    caps = {attack: attack.query_cap(setup.first.shape) for attack in chosen}
    worst = {a: cap * searches_per_image(a, setup.classes.count) for a, cap in caps.items()}
    display.say(
        f"Auditing {counted(len(indices), 'image')} with {', '.join(map(str, chosen))}: "
        f"at most {len(indices) * sum(worst.values()):,} queries."
    )
    scoring = choose_scoring(setup.model, setup.first, chosen, options)
    display.say(f"Evaluator: {scoring.name}, in {scoring.precision} ({scoring.reason}).")

    scratch = TemporaryDirectory(prefix="pixelaudit-") if out is None else None
    folder = Path(scratch.name if scratch else out or "").expanduser()
    records = [_record(attack, cap, scoring) for attack, cap in caps.items()]
    info = _info(setup, dataset, len(indices), seed, scoring)
    with closing(RunWriter(folder, info, records)) as writer, display:
        feed = subjects(setup.model, dataset, setup.labels, indices, scoring.clean_batch_size)
        finished = fooled = 0
        for turn in run_rounds(setup.model, scoring, chosen, feed, seed):
            writer.add(turn.finished)
            finished += len(turn.finished)
            fooled += sum(outcome.status == Status.FOOLED for outcome in turn.finished)
            display.update(
                finished, sum(job.queries / worst[job.attack] for job in turn.running), fooled
            )
        writer.set_info(seconds=time.perf_counter() - started)
    return Result(folder, scratch)


def parse_attacks(attacks: str | Attack | Sequence[str | Attack]) -> list[Attack]:
    given = [attacks] if isinstance(attacks, str | Attack) else attacks
    distinct = {str(attack): attack for attack in map(parse, given)}
    if not distinct:
        raise InputError("no attack was given")
    return list(distinct.values())


def _record(attack: Attack, cap: int, scoring: Scoring) -> AttackRecord:
    target = None if attack.target is None else str(attack.target)
    evaluator = scoring.name if attack.sets_one_pixel_at_a_time else "dense"
    return AttackRecord(str(attack), attack.max_pixels, target, cap, evaluator)


def _info(setup: Setup, dataset: Dataset, images: int, seed: int, scoring: Scoring) -> RunInfo:
    loaded = (name for name in ("numpy", "torch", "timm") if name in sys.modules)
    return RunInfo(
        model=setup.model.name,
        model_settings=dict(setup.model.settings),
        size=list(setup.first.shape),
        classes=setup.classes.count,
        class_names=list(setup.classes.names),
        output=str(setup.model.output),
        data=dataset.source,
        images=images,
        labels="predicted" if setup.labels is None else "given",
        seed=seed,
        evaluator=scoring.name,
        evaluator_reason=scoring.reason,
        precision=scoring.precision,
        notes=setup.notes,
        versions={"pixelaudit": __version__} | {n: str(sys.modules[n].__version__) for n in loaded},
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )
