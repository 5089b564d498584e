"""`transfer`: shows runs' examples to other models, and keeps the figures with each run."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pixelaudit.api.result import Result, Run, as_result
from pixelaudit.attacks import parse
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.core.resize import frame
from pixelaudit.engine.check import require_movable
from pixelaudit.models import Model, as_model
from pixelaudit.oracle.confirmation import Judge
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.studies.source import (
    Examples,
    at_full_strength,
    fit_target,
    some_images,
    source_judge,
    stops_early,
)
from pixelaudit.studies.transfer.answers import answers_to, fingerprint
from pixelaudit.studies.transfer.result import EXTRA, Pair, Transfer, named_by_size, stored_pairs


def transfer(
    runs: Run | Sequence[Run],
    models: Any,
    *,
    batch_size: int | None = None,
    allow_chance: bool = False,
    progress: bool = True,
) -> Transfer:
    """Show each run's examples, their clean images and a noise control to each model.

    `models` is one model, a list of them, or a dict that gives each a name. Each applies its own
    resizing and normalisation. An attack that stopped at its first success is run again at
    full strength, if the run's own model can be had. The figures are also kept with each run.
    """
    results = list(map(as_result, _listed(runs)))
    targets = _named(models)
    if not results or not targets:
        raise InputError("transfer needs a run and a model")
    batch_size = None if batch_size is None else require_whole("batch size", batch_size)
    judges = [[fit_target(model, r.store, batch_size) for model in targets] for r in results]
    if not allow_chance:
        for judge in judges[0]:
            images = some_images(results[0].store, 8)
            require_movable(
                judge, [frame(image, judge.model.framing.for_inputs) for image in images]
            )
    pairs: list[Pair] = []
    notes = [
        f"{j.model.name} is random, so its rates will vary." for j in judges[0] if j.model.is_random
    ]
    sources = _distinct([result.info.model for result in results])
    for result, source, own in zip(results, sources, judges, strict=True):
        examples, problem = _strongest_examples(result, progress)
        found = _measure(result, examples, own, progress)
        pairs += [replace(pair, source=source) for pair in found]
        notes += [*problem, *_keep(result, found)]
    return Transfer(pairs, notes)


def _strongest_examples(result: Result, progress: bool) -> tuple[dict[str, Examples], list[str]]:
    """For each attack of the run, and a note if they could not be made."""
    examples = {record.text: (result, record.text) for record in result.store.attacks}
    if not (early := list(filter(stops_early, examples))):
        return examples, []
    try:
        model = source_judge(result).model
    except InputError as error:
        cause = re.sub(r": [^:]*\(--model\)$", "", str(error))
        return examples, [f"No examples could be made at full strength, since {cause}."]
    for text in early:
        with suppress(InputError):  # an attack of the user's own cannot be read back
            examples[text] = at_full_strength(result, parse(text), model, progress)
    return examples, []


def _measure(
    result: Result, examples: dict[str, Examples], judges: list[Judge], progress: bool
) -> list[Pair]:
    total = sum(len(run.store.examples(name)) for run, name in examples.values())
    answers: list[dict[bytes, int]] = [{} for _ in judges]
    figures = {}
    with ProgressDisplay(total, progress) as display:
        for text, (run, name) in examples.items():
            [attack] = (attack for attack in run.store.attacks if attack.text == name)
            figures[text] = answers_to(run.store, attack, judges, answers, display.advance)
    fingerprints = [fingerprint(j.model, known) for j, known in zip(judges, answers, strict=True)]
    pairs = [
        Pair(
            source=result.info.model,
            attack=text,
            target=judge.model.name,
            target_settings=judge.model.settings,
            target_fingerprint=target_fingerprint,
            stopped_early=stops_early(name) and own["transfer"].total > 0,
            **own,
        )
        for text, (_, name) in examples.items()
        for judge, target_fingerprint, own in zip(judges, fingerprints, figures[text], strict=True)
    ]
    return named_by_size(pairs)


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def _named(models: Any) -> list[Model]:
    if isinstance(models, Mapping):
        return [replace(as_model(model), name=str(name)) for name, model in models.items()]
    loaded = list(map(as_model, _listed(models)))
    names = _distinct([model.name for model in loaded])
    return [replace(model, name=name) for model, name in zip(loaded, names, strict=True)]


def _distinct(names: list[str]) -> list[str]:
    """Two modules of one class have one name, so the second gets a number."""
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct


def _keep(result: Result, found: list[Pair]) -> list[str]:
    """Earlier figures for other targets stay. Returns a note if the run cannot be written to."""
    new = {pair.target_fingerprint for pair in found}
    measured = {(pair.target_fingerprint, pair.attack) for pair in found}

    def is_outdated(pair: Pair) -> bool:
        is_weak = pair.stopped_early and pair.target_fingerprint in new
        return is_weak or (pair.target_fingerprint, pair.attack) in measured

    kept = [pair for pair in stored_pairs(result.store) if not is_outdated(pair)]
    taken = {pair.target for pair in kept if pair.target_fingerprint not in new}
    found = [
        replace(pair, target=f"{pair.target} ({pair.target_fingerprint[:6]})")
        if pair.target in taken
        else pair
        for pair in found
    ]
    return result.store.save_extra(EXTRA, [pair.as_dict() for pair in kept + found])
