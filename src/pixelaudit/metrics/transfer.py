"""What became of one attack's examples on one other model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from pixelaudit.core.threat import Norms
from pixelaudit.metrics.rates import Rate
from pixelaudit.store import RunReader

EXTRA = "transfer"
_EARLY = " at its first success,"


class Trial(NamedTuple):
    """One example, and the classes that the other model gave."""

    label: int
    aim: int | None  # the attack's target class, if it had one
    size: Norms
    ssim: float | None
    is_natural: bool
    on_clean: int
    on_example: int
    on_noise: int


@dataclass(frozen=True)
class Pair:
    """Every rate is the share that `target` gets wrong, of the examples that fooled `source`."""

    source: str
    attack: str
    target: str
    target_settings: dict[str, Any]
    target_fingerprint: str  # tells models of one name apart
    stopped_early: bool  # the attack ended at its first success, maybe well inside its budget
    transfer: Rate  # the paper's
    wrong_when_clean: Rate
    noise: Rate  # the control: a random change of the same size
    transfer_if_right: Rate  # of those that the target gets right when clean, as is the next
    noise_if_right: Rate
    hits_target_class: Rate  # of the targeted examples
    unnatural: Rate  # the share of the examples that are blank or noise
    transfer_if_natural: Rate
    mean_pixels: float | None
    mean_l2: float | None
    mean_linf: float | None
    mean_ssim: float | None

    @classmethod
    def of(cls, trials: Sequence[Trial], **names: Any) -> "Pair":
        def mean(values: Any) -> float | None:
            known = [value for value in values if value is not None]
            return fmean(known) if known else None

        right = [trial for trial in trials if trial.on_clean == trial.label]
        return cls(
            **names,
            transfer=Rate.of(t.on_example != t.label for t in trials),
            wrong_when_clean=Rate.of(t.on_clean != t.label for t in trials),
            noise=Rate.of(t.on_noise != t.label for t in trials),
            transfer_if_right=Rate.of(t.on_example != t.label for t in right),
            noise_if_right=Rate.of(t.on_noise != t.label for t in right),
            hits_target_class=Rate.of(t.on_example == t.aim for t in trials if t.aim is not None),
            unnatural=Rate.of(not t.is_natural for t in trials),
            transfer_if_natural=Rate.of(t.on_example != t.label for t in trials if t.is_natural),
            mean_pixels=mean(t.size.pixels for t in trials),
            mean_l2=mean(t.size.l2 for t in trials),
            mean_linf=mean(t.size.linf for t in trials),
            mean_ssim=mean(t.ssim for t in trials),
        )

    def as_dict(self) -> dict[str, Any]:
        return Rate.spell_out(self)


def named_by_size(pairs: Sequence[Pair]) -> list[Pair]:
    """Examples that did not spend their attack's budget must not go by its name."""
    names: dict[str, str] = {}
    for pair in pairs:
        if pair.stopped_early and pair.attack not in names and _EARLY not in pair.attack:
            name = f"{pair.attack.partition(':')[0]}{_EARLY} mean {_mean_size(pair)}"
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
