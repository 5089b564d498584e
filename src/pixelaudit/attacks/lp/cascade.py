"""The standard suite's Lp attack: cheap searches first, and stronger ones for what they leave."""

from typing import Any, ClassVar

from pixelaudit.attacks.base import Attack, LpAttack, ModelTraits, Round, Stage
from pixelaudit.attacks.lp.adaptive import AdaptiveAPGD
from pixelaudit.attacks.lp.apgd import APGD
from pixelaudit.attacks.lp.estimated import EstimatedGradients, probes_for
from pixelaudit.attacks.lp.normals import BoundaryNormals
from pixelaudit.attacks.lp.rays import RayS
from pixelaudit.attacks.lp.smoothed import SmoothedPGD
from pixelaudit.attacks.lp.square import Square

_LONG_QUERIES, _QUICK_QUERIES = 5000, 300
# Gradients are estimated if one takes no more probes than this. A random model needs larger ones.
_MOST_PROBES, _AMPLITUDES = 4096, {False: 2, True: 8}
_SPOT_STEPS, _SPOT_QUERIES, _LABEL_SPOT_QUERIES = 20, 60, {False: 40, True: 1000}
_LARGE_EPS, _NEAR_MISS = 4 / 255, 0.08


class Cascade(LpAttack):
    """Starts from the most that the model offers: gradients, scores or labels.

    Searches that rely on less are then tried on the most suspect images. If one does better, the
    model misleads the first search, and it goes on to every image that still stands.
    """

    name: ClassVar[str] = "cascade"
    escalates: ClassVar[bool] = True

    def stages(self, model: ModelTraits) -> list[Stage]:
        common: dict[str, Any] = self.model_dump(
            include={"norm", "eps", "target", "stop", "confidence"}
        )
        estimated = EstimatedGradients(amplitude=_AMPLITUDES[model.is_random], **common)
        by_scores = self._with_estimate(model, Square(**common), estimated)
        by_labels = self._with_estimate(model, RayS(**common), BoundaryNormals(**common))
        if model.access == "labels":
            return list(map(Stage, by_labels))
        # Labels are slow to tell, so beside gradients they get a long try only at a large budget.
        is_large = self.norm == "linf" and self.eps >= _LARGE_EPS
        label_queries = _LABEL_SPOT_QUERIES[model.access == "scores" or is_large]
        later = [
            Stage(Square(queries=_SPOT_QUERIES, **common), round=Round.SPOT_CHECK),
            Stage(RayS(queries=label_queries, **common), round=Round.SPOT_CHECK),
            *(Stage(attack, "always", Round.FOLLOW_UP, Square.name) for attack in by_scores),
            *(Stage(attack, "always", Round.FOLLOW_UP, RayS.name) for attack in by_labels),
        ]
        if model.access == "scores":
            return [*map(Stage, by_scores), Stage(by_labels[-1], "blind"), *later]
        smoothed, short = SmoothedPGD(**common), SmoothedPGD(steps=_SPOT_STEPS, **common)
        return [
            Stage(AdaptiveAPGD(**common)),
            Stage(short, near=_NEAR_MISS),
            Stage(smoothed, "always" if model.is_random else "blind"),
            *(Stage(attack, "blind") for attack in (by_scores[-1], by_labels[-1])),
            Stage(short, round=Round.SPOT_CHECK),
            Stage(APGD(**common), round=Round.FOLLOW_UP),
            *later,
            Stage(smoothed, "always", Round.FOLLOW_UP, SmoothedPGD.name),
        ]

    def _with_estimate(self, model: ModelTraits, search: Attack, estimate: Attack) -> list[Attack]:
        """A short random search and then an estimate; or a long search, if that costs too much."""
        probes = probes_for(model.shape)
        has_room = self.queries is None or self.queries > probes + 2 * _QUICK_QUERIES
        if probes > _MOST_PROBES or not has_room:
            return [search.model_copy(update={"queries": self.queries or _LONG_QUERIES})]
        return [search.model_copy(update={"queries": _QUICK_QUERIES}), estimate]
