"""`defend`: what detectors and defences achieve against a run's attacks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pixelaudit.analysis.protection import EXTRA, Measure
from pixelaudit.analysis.rates import Rate
from pixelaudit.api.audit import Attacks, parse_attacks
from pixelaudit.api.defended import defended
from pixelaudit.api.result import Result, as_result
from pixelaudit.api.trial import Trial
from pixelaudit.attacks import Attack, parse
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.data import open_data
from pixelaudit.defences import DEFENCES, DETECTORS, Defence, Detector
from pixelaudit.defences import parse as parse_defence
from pixelaudit.defences.detectors import Disagreement, FeatureSqueezing, fewest_to_fit
from pixelaudit.engine.clean_set import CleanSet
from pixelaudit.engine.transfer import fit_target
from pixelaudit.models import Model, as_model, load_model
from pixelaudit.report.protection import protection_text
from pixelaudit.store import RunReader, save_extra

if TYPE_CHECKING:
    import pandas as pd

_CHECKED_IMAGES = 16


@dataclass(frozen=True, repr=False)
class Protection:
    """A row for each attack and each defence or detector. Printing it gives the table."""

    rows: list[Measure]
    notes: list[str]
    detectors: dict[str, Detector]  # each fitted on all the clean images, and ready for new ones

    def as_dict(self) -> dict[str, Any]:
        return {"rows": [row.as_dict() for row in self.rows], "notes": self.notes}

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(map(Rate.flatten, self.rows))

    def __repr__(self) -> str:
        return protection_text(self.rows, self.notes)


def defend(
    run: Result | str | os.PathLike[str],
    model: Any = None,
    images: Any = None,
    labels: Any = None,
    *,
    defences: Sequence[str | Defence] | None = None,
    detectors: Sequence[str | Detector] | None = None,
    attacks: Attacks | None = None,
    other: Any = None,
    limit: int = 100,
    false_positive_rate: float = 0.05,
    device: str = "auto",
    progress: bool = True,
) -> Protection:
    """Measure defences and detectors on a run's examples, and then attack them afresh.

    `model` and the clean `images` default to the run's own. `other` is a second architecture, for
    the disagreement detector. The fresh attacks search `limit` images. The figures are also kept
    with the run, for its report.
    """
    result = as_result(run)
    store, notes = result.store, []
    filters = list(map(parse_defence, _or_all(defences, DEFENCES)))
    chosen = _one_of_each(store) if attacks is None else parse_attacks(attacks)
    limit = require_whole("limit", limit)
    fewest_to_fit(false_positive_rate)
    names = _or_all(
        detectors, [n for n in DETECTORS if n != Disagreement.name or other is not None]
    )
    if unknown := [
        name for name in names if not isinstance(name, Detector) and name not in DETECTORS
    ]:
        raise InputError(
            f"unknown detector {unknown[0]!r}: the detectors are {', '.join(DETECTORS)}"
        )
    if Disagreement.name in names and other is None:
        raise InputError("the disagreement detector needs a second model (--other)")
    if detectors is None and other is None:
        notes.append("The disagreement detector needs a second model (--other), and was left out.")
    if attacks is None and len(chosen) < len(store.attacks):
        notes.append(
            "Of attacks that differ only in their budget, one is shown; -a chooses others."
        )

    own = _the_runs_model(result, model, device)
    second = None if other is None else fit_target(as_model(other), store).model
    if images is None:
        clean = CleanSet.of_run(store)
    else:
        clean = CleanSet.of_data(open_data(images, labels), own, store.info.seed)
    trial = Trial(store, own, clean, chosen, limit, false_positive_rate, progress)
    rows, fitted = trial.run(filters, [_detector(name, own, second) for name in names])
    protection = Protection(rows, [*notes, *trial.notes], fitted)
    protection.notes.extend(save_extra(store.folder, EXTRA, protection.as_dict()))
    return protection


def _or_all(given: Any, everything: Any) -> list[Any]:
    if isinstance(given, str | Defence | Detector):
        return [given]
    return list(everything if given is None else given)


def _detector(given: str | Detector, model: Model, other: Model | None) -> Detector:
    if isinstance(given, Detector):
        return given
    if given == Disagreement.name and other is not None:
        return Disagreement(model=model, other=other)
    return FeatureSqueezing(model=model) if given == FeatureSqueezing.name else DETECTORS[given]()


def _one_of_each(store: RunReader) -> list[Attack]:
    """Of several budgets: the fewest pixels, and the largest eps."""
    by_kind: dict[str, Attack] = {}
    for record in sorted(store.attacks, key=lambda record: record.pixels or -(record.eps or 0)):
        attack = parse(record.text)
        kind = attack.name, attack.model_dump(exclude={"eps", "pixels", "hide_below"})
        by_kind.setdefault(repr(kind), attack)
    texts = [record.text for record in store.attacks]
    return sorted(by_kind.values(), key=lambda attack: texts.index(str(attack)))


def _the_runs_model(result: Result, given: Any, device: str) -> Model:
    store = result.store
    model = as_model(given) if given is not None else result.model or _load_again(store, device)
    model = fit_target(model, store).model
    query = "SELECT e.prediction, path FROM examples e ORDER BY confidence DESC LIMIT ?"
    for prediction, path in store.rows(query, _CHECKED_IMAGES):
        if not model.is_random and model.classify([store.picture(path)]).argmax() != prediction:
            raise InputError(
                f"{model.name} is not the model of this run: it answers otherwise on {path}. "
                "Check its weights, mean and std"
            )
    return model


def _load_again(store: RunReader, device: str) -> Model:
    options = dict(store.info.model_source)
    source = options.pop("source", None)
    if source is None:
        raise InputError(
            f"{store.folder} does not say where {store.info.model} is: give it (--model)"
        )
    file = Path(source.rpartition(":")[0])
    # A run from someone else must not be able to bring the code that is run.
    if file.suffix == ".py" and (file.resolve() != file or file.is_relative_to(store.folder)):
        raise InputError(f"{source} could have come with the run: to run it, give it (--model)")
    return defended(
        load_model(source, **options, device=device), *store.info.model_settings.get("defences", ())
    )
