"""`transfer`: do a run's examples fool other models too?"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pixelaudit.analysis.rates import Rate
from pixelaudit.analysis.transfer import EXTRA, Pair, stored_pairs
from pixelaudit.api.result import Result, as_result
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.engine.transfer import fit_target, measure
from pixelaudit.models import Model, as_model
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.report.transfer import transfer_text
from pixelaudit.store import save_extra

if TYPE_CHECKING:
    import pandas as pd

Run = Result | str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Transfer:
    """A pair for each run, attack and target. Printing it gives the tables."""

    pairs: list[Pair]
    notes: list[str]

    def as_dict(self) -> dict[str, Any]:
        return {"pairs": [pair.as_dict() for pair in self.pairs], "notes": self.notes}

    def to_frame(self) -> "pd.DataFrame":
        """A row for each pair. A rate that is undefined is NaN."""
        import pandas as pd

        rows = [Rate.flatten(pair) | {"examples": pair.transfer.total} for pair in self.pairs]
        return pd.DataFrame(rows).drop(columns=["target_settings", "target_fingerprint"])

    def matrix(self, rate: str = "transfer") -> "pd.DataFrame":
        """One of the rates, with a row for each source and attack and a column for each target."""
        return self.to_frame().pivot(index=["source", "attack"], columns="target", values=rate)

    def __repr__(self) -> str:
        return transfer_text(self.pairs, self.notes)


def transfer(
    runs: Run | Sequence[Run], models: Any, *, batch_size: int | None = None, progress: bool = True
) -> Transfer:
    """Show each run's examples, their clean images and a noise control to each model.

    `models` is one model, a list of them, or a dict that gives each a name. Each applies its own
    resizing and normalisation. The figures are also kept with each run, for its report.
    """
    results = list(map(as_result, _listed(runs)))
    targets = _named(models)
    if not results or not targets:
        raise InputError("transfer needs a run and a model")
    batch_size = None if batch_size is None else require_whole("batch size", batch_size)
    judges = [[fit_target(model, r.store, batch_size) for model in targets] for r in results]
    sources = _distinct([result.info.model for result in results])

    count = "SELECT count(*) FROM examples WHERE rank = 0"
    total = sum(n for result in results for (n,) in result.store.rows(count))
    pairs: list[Pair] = []
    notes = [
        f"{j.model.name} is random, so its rates will vary." for j in judges[0] if j.model.is_random
    ]
    with ProgressDisplay(total, progress) as display:
        for result, source, own in zip(results, sources, judges, strict=True):
            found = list(measure(result.store, own, display.advance))
            pairs += [replace(pair, source=source) for pair in found]
            notes += _keep(result, found)
    return Transfer(pairs, notes)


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
    kept = [pair for pair in stored_pairs(result.store) if pair.target_fingerprint not in new]
    taken = {pair.target for pair in kept}
    found = [
        replace(pair, target=f"{pair.target} ({pair.target_fingerprint[:6]})")
        if pair.target in taken
        else pair
        for pair in found
    ]
    return save_extra(result.folder, EXTRA, [pair.as_dict() for pair in kept + found])
