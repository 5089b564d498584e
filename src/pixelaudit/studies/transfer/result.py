"""What became of each attack's examples on each other model, and its tables."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pixelaudit.metrics.rates import Rate
from pixelaudit.report.tables import DASH, Grid, Printable, number, percent, with_interval
from pixelaudit.store import RunReader

if TYPE_CHECKING:
    import pandas as pd

EXTRA = "transfer"
_LEGEND = (
    "Transfer is the share of the examples that the target gets wrong, with its 95% interval. It "
    "includes the images that it gets wrong anyway; the last rates leave those out. Noise is a "
    "random perturbation of the same size."
)
_STOPPED_EARLY = (
    "A row that is named by the size of its examples stopped at the first success, so it says "
    "nothing about the attack's threat model."
)
_EARLY = " at its first success,"


@dataclass(frozen=True)
class Pair:
    """Every rate is the share that `target` gets wrong, of the examples that fooled `source`."""

    source: str
    attack: str
    target: str
    target_settings: dict[str, Any]
    target_fingerprint: str  # tells models of one name apart
    stopped_early: bool  # the attack ended at its first success, maybe well inside its limit
    transfer: Rate  # the paper's
    wrong_when_clean: Rate
    noise: Rate  # the control: a random perturbation of the same size
    transfer_if_right: Rate  # of those that the target gets right when clean, as is the next
    noise_if_right: Rate
    hits_target_class: Rate  # of the targeted examples
    unnatural: Rate  # the share of the examples that are blank or noise
    transfer_if_natural: Rate
    mean_pixels: float | None
    mean_l2: float | None
    mean_linf: float | None
    mean_ssim: float | None

    def as_dict(self) -> dict[str, Any]:
        return Rate.spell_out(self)


@dataclass(frozen=True, repr=False)
class Transfer(Printable):
    """A pair for each run, attack and target. Printing it gives the tables."""

    pairs: list[Pair]
    notes: list[str]
    text_width = 120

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

    def parts(self) -> list[Grid | str]:
        return [*_grids(self.pairs), *self.notes, *_cautions(self.pairs)]


def named_by_size(pairs: Sequence[Pair]) -> list[Pair]:
    """Examples that did not spend their attack's threat model must not go by its name."""
    names: dict[str, str] = {}
    for pair in pairs:
        if pair.stopped_early and pair.attack not in names and _EARLY not in pair.attack:
            name = f"{pair.attack.partition(':')[0]}{_EARLY} mean {_mean_size(pair)}"
            name += "".join(f", {file}" for file in re.findall(r"file=\w+", pair.attack))
            taken = sum(other.startswith(name) for other in names.values())
            names[pair.attack] = f"{name} ({taken + 1})" if taken else name
    return [
        replace(pair, attack=names.get(pair.attack, pair.attack)) if pair.stopped_early else pair
        for pair in pairs
    ]


def _mean_size(pair: Pair) -> str:
    if "pixels=" in pair.attack:
        return f"{pair.mean_pixels or 0:.1f} pixels"
    if "norm=l2" in pair.attack:
        return f"L2 {pair.mean_l2 or 0:.3f}"
    return f"L-inf {255 * (pair.mean_linf or 0):.1f}/255"


def stored_pairs(run: RunReader) -> list[Pair]:
    return run.extra(EXTRA, lambda rows: [Pair(**Rate.revive(row)) for row in rows]) or []


def _grids(pairs: Sequence[Pair]) -> list[Grid]:
    by_models: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    pairs = named_by_size(pairs)  # stored rows may be older than these names
    for pair in pairs:
        by_models[pair.source, pair.target].append(pair)
    grids = [_rates(own) for own in by_models.values()]
    rows = {(pair.source, pair.attack): pair for pair in pairs}
    headings = ["Source", "Attack", "Pixels", "L2", "L-inf", "SSIM", "Blank or noise"]
    grids.append(Grid("The examples, on average", headings, list(map(_sizes, rows.values()))))
    if len(by_models) > 1:
        targets = list(dict.fromkeys(pair.target for pair in pairs))
        cells = {(pair.source, pair.attack, pair.target): percent(pair.transfer) for pair in pairs}
        matrix = [[*row, *(cells.get((*row, t), DASH) for t in targets)] for row in rows]
        grids.append(Grid("Transfer, source by target", ["Source", "Attack", *targets], matrix))
    return grids


def _rates(pairs: Sequence[Pair]) -> Grid:
    columns = {
        "Attack": [pair.attack for pair in pairs],
        "Examples": [f"{pair.transfer.total:,}" for pair in pairs],
        "Transfer": [with_interval(pair.transfer) for pair in pairs],
        "Noise": [percent(pair.noise) for pair in pairs],
        "Wrong anyway": [percent(pair.wrong_when_clean) for pair in pairs],
    }
    if any(pair.unnatural.count for pair in pairs):
        columns["Without blank and noise"] = [with_interval(p.transfer_if_natural) for p in pairs]
    if any(pair.hits_target_class.total for pair in pairs):
        columns["To the target class"] = [percent(pair.hits_target_class) for pair in pairs]
    columns["If right when clean"] = [with_interval(pair.transfer_if_right) for pair in pairs]
    columns["Noise, likewise"] = [percent(pair.noise_if_right) for pair in pairs]
    title = f"Transfer from {pairs[0].source} to {pairs[0].target}"
    return Grid(title, list(columns), list(zip(*columns.values(), strict=True)))


def _sizes(pair: Pair) -> list[str]:
    linf = DASH if pair.mean_linf is None else f"{255 * pair.mean_linf:.1f}/255"
    sizes = number(pair.mean_pixels, ",.1f"), number(pair.mean_l2, ".3f"), linf
    return [
        pair.source,
        pair.attack,
        *sizes,
        number(pair.mean_ssim, ".4f"),
        percent(pair.unnatural),
    ]


def _cautions(pairs: Sequence[Pair]) -> list[str]:
    doubtful = dict.fromkeys(
        pair.target for pair in pairs if pair.wrong_when_clean.interval[0] > 0.5
    )
    stopped_early = any(pair.stopped_early for pair in pairs)
    return [
        *(
            f"{target} gets most of the clean images wrong, so its rates say little. Check its "
            "size, mean, std and the order of its classes."
            for target in doubtful
        ),
        *([_STOPPED_EARLY] if stopped_early else []),
        _LEGEND,
    ]
