"""Settles, before any attack starts, which attacks can run on a model, and how they reach it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pixelaudit.attacks import distinct, parse, score_only_names
from pixelaudit.attacks.base import Attack, L0Attack, ModelTraits, Shape
from pixelaudit.attacks.suite import file_suite, standard_suite
from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.core.threat import L0
from pixelaudit.engine.certifiable import why_not_certifiable
from pixelaudit.engine.speed import Speed, time_model
from pixelaudit.models import Model
from pixelaudit.models.service import Service
from pixelaudit.oracle.access import Access, AccessOptions

_SMALLEST_SHARD = 16
_MISLEADING = (
    "The model's gradients point the wrong way, so {} will overstate its robustness. The standard "
    "suite does not rely on them."
)


@dataclass(frozen=True)
class Config:
    """All that a worker is told."""

    model: Model  # calibrated
    first: Pixels  # an image as the model gets it
    attacks: Sequence[Attack]
    with_suite: bool = False  # the standard one, which depends on what the model offers
    options: AccessOptions = field(default_factory=AccessOptions)
    seed: int = 0
    is_timed: bool = False  # for an estimate of the run's time
    with_files: bool = False  # the suite's file rows too
    service: Service | None = None  # it has the last word on each file

    @property
    def searched_shape(self) -> Shape:
        region = self.options.region
        return self.first.shape if region is None else region.shape_in(self.first.shape)

    def attacks_for(self, model: ModelTraits) -> list[Attack]:
        suite = standard_suite(model.shape, model.access) if self.with_suite else []
        return distinct([*suite, *(file_suite() if self.with_files else []), *self.attacks])


@dataclass(frozen=True)
class Plan:
    """What a worker made of its config."""

    attacks: list[Attack]
    model: ModelTraits
    caps: dict[str, int]  # each attack's queries for an image and target, over all of its stages
    evaluator: str
    reason: str
    precision: str  # the lowest in use
    notes: list[str]
    shard_size: int
    speed: Speed | None  # if it was timed


def make_plan(config: Config, access: Access) -> Plan:
    model, gradients = config.model, access.gradients
    traits = ModelTraits("gradients", config.searched_shape, model.is_random, bool(model.masking))
    if gradients.problem:
        traits = traits._replace(access="scores" if access.has_scores else "labels")
    attacks, notes = config.attacks_for(traits), []
    by_gradient = [a for a in attacks if all(s.attack.counts_gradients for s in a.stages(traits))]
    if gradients.are_misleading and by_gradient:
        notes.append(_MISLEADING.format(", ".join(dict.fromkeys(a.name for a in by_gradient))))
    for attack in attacks:
        needs_them = any(stage.attack.access == "gradients" for stage in attack.stages(traits))
        # A pixel search only takes hints from gradients, and loses little if they are zero.
        can_do_without = isinstance(attack, L0Attack) and gradients.exact
        if gradients.problem and needs_them and not can_do_without:
            raise InputError(
                f"{attack.name} needs gradients, and {model.name} has none to use: "
                f"{gradients.problem}. These do without: {', '.join(score_only_names())}"
            )
    if gradients.problem and config.with_suite:
        notes.append(
            f"The model is searched by its {traits.access} alone, because {gradients.problem}. "
            "An attacker who has its gradients may do better, above all at small budgets."
        )
    if model.defence is not None and (limit := model.defence.hides_below) is not None:
        # Bright pixels are what such a defence removes, so a fair search also tries dim ones.
        bright = [a for a in attacks if isinstance(a, L0Attack) and a.hide_below is None]
        bright = [attack for attack in bright if not attack.certifies]
        attacks += [attack.model_copy(update={"hide_below": float(limit)}) for attack in bright]
    if pixels := _worth_certifying(model, attacks):
        if problem := why_not_certifiable(model, config.first, pixels):
            notes.append(f"The model cannot be certified, because {problem}.")
        else:
            attacks.append(parse(f"certify:pixels={pixels:g}"))
    attacks = distinct(attacks)
    shard_size = max(_SMALLEST_SHARD, *map(access.lanes_for, attacks))
    reason = "; ".join(access.reasons)
    caps = {str(attack): attack.queries or _worst_case(attack, traits) for attack in attacks}
    return Plan(
        attacks, traits, caps, access.evaluator, reason, access.precision, notes,
        shard_size, time_model(access, attacks, config.first) if config.is_timed else None,
    )  # fmt: skip


def _worth_certifying(model: Model, attacks: Sequence[Attack]) -> float:
    """The largest budget that the model's masking covers, unless it is to be certified anyway."""
    most = model.masking.pixels if model.masking else 0
    budgets = {L0(pixels) for pixels in range(1, most + 1)}
    covered = [attack for attack in attacks if attack.threat_model in budgets]
    largest = max(covered, key=lambda a: (a.threat_model.radius, a.certifies), default=None)
    return 0 if largest is None or largest.certifies else largest.threat_model.radius


def _worst_case(attack: Attack, model: ModelTraits) -> int:
    if attack.file is None:
        return sum(stage.attack.query_cap(model.shape) for stage in attack.stages(model))
    stages = (stage for stage in attack.stages(model) if stage.when != "hinted")
    return sum(stage.attack.query_cap_on_photos(model.shape) for stage in stages)
