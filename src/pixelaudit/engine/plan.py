"""Settles, before any attack starts, which attacks can run on a model, and how they reach it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pixelaudit.attacks import distinct, score_only_names
from pixelaudit.attacks.base import Attack, L0Attack
from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.models import Model
from pixelaudit.oracle.access import Access, AccessOptions

_SMALLEST_SHARD = 16
_MISLEADING = (
    "The model's gradients point the wrong way, so gradient attacks will overstate its "
    "robustness; square reads scores only."
)


@dataclass(frozen=True)
class Config:
    """All that a worker is told. `optional` attacks are left out if the model lacks gradients."""

    model: Model  # calibrated
    first: Pixels  # an image as the model gets it
    attacks: Sequence[Attack]
    optional: Sequence[Attack] = ()
    options: AccessOptions = field(default_factory=AccessOptions)
    seed: int = 0


@dataclass(frozen=True)
class Plan:
    """What a worker made of its config."""

    attacks: list[Attack]
    evaluator: str
    reason: str
    precision: str  # the lowest in use
    notes: list[str]
    shard_size: int


def make_plan(config: Config, access: Access) -> Plan:
    model, gradients = config.model, access.gradients
    notes = [_MISLEADING] if gradients.are_misleading else []
    unable = [a for a in config.attacks if a.access == "gradients" and gradients.problem]
    for attack in unable:
        # A pixel search only takes hints from gradients, and loses little if they are zero.
        if attack not in config.optional and not (isinstance(attack, L0Attack) and gradients.exact):
            raise InputError(
                f"{attack.name} needs gradients, and {model.name} has none to use: "
                f"{gradients.problem}. These read scores only: {', '.join(score_only_names())}"
            )
    if unable:
        notes.append(
            f"No gradient attack can search this model: {gradients.problem}. "
            "That is not robustness; square tests L-inf from scores alone."
        )
    attacks = [a for a in config.attacks if a not in unable or a not in config.optional]
    if model.defence is not None and (limit := model.defence.hides_below) is not None:
        # Bright pixels are what such a defence removes, so a fair search also tries dim ones.
        bright = [a for a in attacks if isinstance(a, L0Attack) and a.hide_below is None]
        attacks += [attack.model_copy(update={"hide_below": float(limit)}) for attack in bright]
    shard_size = max(_SMALLEST_SHARD, *map(access.lanes_for, attacks))
    reason = "; ".join(access.reasons)
    return Plan(distinct(attacks), access.evaluator, reason, access.precision, notes, shard_size)
