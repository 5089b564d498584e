"""`audit`: the main job."""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import numpy as np

from pixelaudit import __version__
from pixelaudit.api.result import Result
from pixelaudit.attacks import Attack, parse_all
from pixelaudit.attacks.base import PixelAttack
from pixelaudit.attacks.faint.base import FaintAttack
from pixelaudit.attacks.suite import STANDARD, standard_suite
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.core.outcome import Status
from pixelaudit.data import Dataset, open_data
from pixelaudit.engine.chance import require_better_than_chance
from pixelaudit.engine.evaluators import (
    EvaluatorChoice,
    Precision,
    ScoringOptions,
)
from pixelaudit.engine.job import Subject, searches_per_image
from pixelaudit.engine.plan import Plan, make_plan
from pixelaudit.engine.prepare import Setup, prepare
from pixelaudit.engine.subjects import Unattacked, subjects
from pixelaudit.models import as_model
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.report.wording import counted, model_in_words
from pixelaudit.store import AttackRecord, RunInfo, RunWriter, refuse_used_folder

_KEPT_IMAGES, _KEPT_BYTES = 2000, 150 * 2**20
_LIBRARIES = ("numpy", "torch", "timm", "transformers", "keras", "onnxruntime")
Attacks: TypeAlias = str | Attack | Sequence[str | Attack]


def audit(
    model: Any,
    images: Any,
    labels: Any = None,
    attacks: Attacks = "pixel",
    *,
    seed: int = 0,
    limit: int | None = None,
    out: str | os.PathLike[str] | None = None,
    evaluator: EvaluatorChoice = "auto",
    precision: Precision = "auto",
    batch_size: int | None = None,
    allow_chance: bool = False,
    progress: bool = True,
) -> Result:
    """Attack each image with each attack, and return the verified outcomes.

    `model` comes from `load_model`, or is anything that it takes. `images` is a uint8 array
    (N, H, W, C), a tensor, PIL images, a `Dataset`, or any path that the command takes. Without
    labels, the model's own predictions stand in. `attacks="standard"` is the command's default
    suite. `limit` takes a seeded sample across classes. The run is kept in `out`, a new or empty
    folder; without it, only as long as the result. Clean accuracy near chance stops the run,
    unless `allow_chance` is set.
    """
    started = time.perf_counter()
    chosen = parse_attacks(attacks)
    options = ScoringOptions(evaluator, precision, batch_size)
    seed = require_whole("seed", seed, least=0)
    if out is not None:
        refuse_used_folder(Path(out).expanduser())
    dataset = open_data(images, labels)
    indices = dataset.sample(None if limit is None else require_whole("limit", limit), seed)
    setup = prepare(as_model(model), dataset, indices, chosen)

    if not allow_chance:
        require_better_than_chance(setup, indices)
    suite = standard_suite(setup.first.shape) if STANDARD in _listed(attacks) else []
    optional = [attack for attack in suite if str(attack) not in map(str, chosen)]
    plan = make_plan(setup, [*suite, *chosen], optional, options)
    caps = {attack: attack.query_cap(setup.first.shape) for attack in plan.attacks}
    info = _info(setup, dataset, len(indices), seed, plan)

    display = ProgressDisplay(len(indices) * len(caps), progress)
    display.say(
        f"Auditing {counted(len(indices), 'image')} with {', '.join(map(str, caps))}: "
        f"at most {cost_in_words(caps, len(indices), setup.classes.count)}."
    )
    display.say(model_in_words(info))
    display.say(f"Evaluator: {info.evaluator}, in {info.precision} ({info.evaluator_reason}).")
    for note in info.notes:
        display.say(note)

    scratch = TemporaryDirectory(prefix="pixelaudit-") if out is None else None
    folder = Path(scratch.name if scratch else out or "").expanduser()
    records = [_record(attack, cap, info.evaluator) for attack, cap in caps.items()]
    with closing(RunWriter(folder, info, records)) as writer, display:
        finished = fooled = 0
        kept = _to_keep(indices, setup.first.size, seed)
        feed = subjects(plan.clean_judge, setup.dataset, setup.label_of, indices)
        for turn in plan.rounds(_keeping(feed, kept, writer), seed):
            writer.add(turn.finished)
            finished += len(turn.finished)
            fooled += sum(outcome.status == Status.FOOLED for outcome in turn.finished)
            display.update(finished, turn.under_way, fooled)
        writer.set_info(seconds=time.perf_counter() - started)
    return Result(folder, scratch, setup.model)


def parse_attacks(attacks: Attacks) -> list[Attack]:
    """All but the standard suite, which depends on the model."""
    if not _listed(attacks):
        raise InputError("no attack was given")
    return [attack for text in _listed(attacks) if text != STANDARD for attack in parse_all(text)]


def _listed(attacks: Attacks) -> Sequence[str | Attack]:
    return [attacks] if isinstance(attacks, str | Attack) else attacks


def _to_keep(indices: list[int], image_bytes: int, seed: int) -> set[int]:
    """The clean images that the run holds for later measurements, whether fooled or not."""
    count = min(len(indices), _KEPT_IMAGES, _KEPT_BYTES // image_bytes)
    return set(np.random.default_rng(seed).choice(indices, count, replace=False).tolist())


def _keeping(
    feed: Iterator[Subject | Unattacked], kept: set[int], writer: RunWriter
) -> Iterator[Subject | Unattacked]:
    for subject in feed:
        if subject.sample.index in kept and subject.clean is not None:
            writer.keep_clean(subject.sample, subject.clean)
        yield subject


def cost_in_words(caps: dict[Attack, int], images: int, classes: int) -> str:
    totals: Counter[str] = Counter()
    for attack, cap in caps.items():
        in_gradients = isinstance(attack, FaintAttack) and attack.needs_gradients
        unit = "gradient passes" if in_gradients else "queries"
        totals[unit] += images * cap * searches_per_image(attack, classes)
    return " and ".join(f"{total:,} {unit}" for unit, total in totals.items())


def _record(attack: Attack, cap: int, evaluator: str) -> AttackRecord:
    norm, limit = attack.budget
    is_sparse = isinstance(attack, PixelAttack) and attack.sets_one_pixel_at_a_time
    return AttackRecord(
        text=str(attack),
        pixels=int(limit) if norm == "pixels" and limit else None,
        target=None if attack.target is None else str(attack.target),
        queries=cap,
        evaluator=evaluator if is_sparse else "dense",
        norm=norm,
        eps=None if norm == "pixels" else limit,
        uses_gradients=attack.needs_gradients,
    )


def _info(setup: Setup, dataset: Dataset, images: int, seed: int, plan: Plan) -> RunInfo:
    evaluator, reason, precision = plan.describe()
    loaded = (name for name in _LIBRARIES if name in sys.modules)
    return RunInfo(
        model=setup.model.name,
        model_settings=dict(setup.model.settings),
        model_source=dict(setup.model.source),
        size=list(setup.first.shape),
        classes=setup.classes.count,
        class_names=list(setup.classes.names),
        output=str(setup.model.output),
        data=dataset.source,
        images=images,
        labels="predicted" if setup.label_of is None else "given",
        seed=seed,
        evaluator=evaluator,
        evaluator_reason=reason,
        precision=precision,
        notes=[*setup.notes, *plan.notes],
        versions={"pixelaudit": __version__} | {n: str(sys.modules[n].__version__) for n in loaded},
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )
