"""`defend`: chooses the attacks, defences and detectors, and keeps the figures with the run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pixelaudit.api.audit import Attacks, parse_attacks
from pixelaudit.api.result import Run, as_result
from pixelaudit.attacks import Attack, distinct, parse
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.core.settings import Settings
from pixelaudit.data import open_data
from pixelaudit.defences import DEFENCES, DETECTORS, Defence, Detector, load_detector
from pixelaudit.defences import parse as parse_defence
from pixelaudit.defences.detectors import Disagreement, fewest_to_fit
from pixelaudit.models import Model, as_model
from pixelaudit.store import AttackRecord, RunReader
from pixelaudit.studies.defend.clean_set import given_images, kept_images
from pixelaudit.studies.defend.evaluation import Evaluation
from pixelaudit.studies.defend.result import EXTRA, DefenceEvaluation, stored_evaluation
from pixelaudit.studies.source import fit_target, source_judge

_ON_FILES = "To test a defence against files, audit the model with it (--defence, pa.defended)."


def defend(
    run: Run,
    model: Any = None,
    images: Any = None,
    labels: Any = None,
    *,
    defences: Sequence[str | Defence] | None = None,
    detectors: Sequence[str | Detector] | None = None,
    attacks: Attacks | None = None,
    other: Any = None,
    bits: int | None = None,
    window: tuple[float, float] | str | None = None,
    limit: int = 100,
    false_positive_rate: float = 0.05,
    paper_thresholds: bool = False,
    device: str = "auto",
    progress: bool = True,
) -> DefenceEvaluation:
    """Measure defences and detectors on a run's examples, and then attack them afresh.

    `model` and the clean `images` default to the run's own. `other` is a second architecture, for
    the disagreement detector. The fresh attacks search `limit` images. The figures are also kept
    with the run, for its report.
    """
    result = as_result(run)
    store, notes = result.store, []
    filters = list(map(parse_defence, _or_all(defences, DEFENCES)))
    chosen = _one_of_each(store) if attacks is None else _named_attacks(store, attacks)
    if not chosen or any(attack.file for attack in chosen):
        raise InputError(f"defend works at the model's input, and not on files. {_ON_FILES}")
    limit = require_whole("limit", limit)
    fewest_to_fit(false_positive_rate)
    names = _or_all(
        detectors, [n for n in DETECTORS if n != Disagreement.name or other is not None]
    )
    for name in names:
        if not (isinstance(name, Detector) or name in DETECTORS or str(name).endswith(".json")):
            raise InputError(f"unknown detector {name!r}: the detectors are {', '.join(DETECTORS)}")
    if Disagreement.name in names and other is None:
        raise InputError("the disagreement detector needs a second model (--other)")
    if detectors is None and other is None:
        notes.append("The disagreement detector needs a second model (--other), and was left out.")
    if attacks is None and store.uploads:
        notes.append(f"The run's file attacks were left out. {_ON_FILES}")
    if attacks is None and len(chosen) < sum(not attack.upload for attack in store.attacks):
        notes.append("Of attacks that differ only in their limit, one is shown; -a chooses others.")
    new = [attack for attack in chosen if not store.attacks_called(attack)]
    notes += [f"The run has no examples of {attack}, so it is only run afresh." for attack in new]

    judge = source_judge(result, model, device)
    own = judge.model
    second = None if other is None else fit_target(as_model(other), store).model
    if images is None:
        clean = kept_images(store)
    else:
        dataset = open_data(images, labels, bits=bits, window=window)
        clean = given_images(dataset, own, store.info.seed)
    evaluation = Evaluation(result, judge, *clean, chosen, limit, false_positive_rate, progress)
    rows, fitted = evaluation.run(
        filters, [_detector(n, own, second, paper_thresholds) for n in names]
    )
    found = DefenceEvaluation(rows, [*notes, *evaluation.notes], fitted)
    found.notes.extend(_keep(store, found))
    return found


def _keep(store: RunReader, found: DefenceEvaluation) -> list[str]:
    """Earlier rows for other defences stay. Returns a note if the run cannot be written to."""
    rows = {(row.attack, row.name): row for row in [*stored_evaluation(store).rows, *found.rows]}
    attacks = [attack for attack, _ in rows]
    ordered = sorted(rows.values(), key=lambda row: attacks.index(row.attack))
    problems = store.save_extra(EXTRA, replace(found, rows=ordered).as_dict())
    for name, detector in found.detectors.items():
        if name in DETECTORS and detector.threshold is not None and not problems:
            problems = store.save_extra(f"detector-{name}", detector.as_dict())
    return problems


def _named_attacks(store: RunReader, attacks: Attacks) -> list[Attack]:
    """A bare name means the run's own attacks of that name, at the model's input if it has any."""
    on_files = {attack.text for attack in store.attacks if attack.upload}
    texts = []
    for given in _or_all(attacks, ()):
        own = store.attacks_called(given)
        texts += [text for text in own if text not in on_files] or own or [given]
    if not (chosen := parse_attacks(texts)):
        raise InputError("name the attacks, or leave them out for the run's own")
    return distinct(chosen)


def _or_all(given: Any, everything: Any) -> list[Any]:
    if isinstance(given, str | Settings | Detector):
        return [given]
    return list(everything if given is None else given)


def _detector(given: str | Detector, model: Model, other: Model | None, paper: bool) -> Detector:
    if isinstance(given, Detector):
        return given
    if given not in DETECTORS:
        return load_detector(given, model=model, **({} if other is None else {"other": other}))
    kind: Any = DETECTORS[given]
    make = kind.from_paper if paper and hasattr(kind, "from_paper") else kind
    detector: Detector = make(**kind.models_among({"model": model, "other": other}))
    return detector


def _preference(attack: AttackRecord) -> float:
    limit = attack.threat_model.limit or 0
    return limit if attack.norm == "pixels" else -limit


def _one_of_each(store: RunReader) -> list[Attack]:
    """Of several limits: the fewest pixels, and the largest eps."""
    by_kind: dict[str, Attack] = {}
    for record in sorted((a for a in store.attacks if not a.upload), key=_preference):
        attack = parse(record.text)
        kind = attack.name, attack.model_dump(exclude={"eps", "pixels", "hide_below"})
        by_kind.setdefault(repr(kind), attack)
    texts = [record.text for record in store.attacks]
    return sorted(by_kind.values(), key=lambda attack: texts.index(str(attack)))
