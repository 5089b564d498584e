"""The standard suite's Lp attack: cheap searches first, and stronger ones for what they leave."""

from typing import Any, ClassVar

from pixelaudit.attacks.base import LpAttack, ModelTraits, Round, Stage
from pixelaudit.attacks.lp.adaptive import AdaptiveAPGD
from pixelaudit.attacks.lp.apgd import APGD
from pixelaudit.attacks.lp.rays import RayS
from pixelaudit.attacks.lp.smoothed import SmoothedPGD
from pixelaudit.attacks.lp.square import Square

_SQUARE_QUERIES = 5000
_SPOT_STEPS, _SPOT_QUERIES = 20, 150


class Cascade(LpAttack):
    """Starts from the most that the model offers: gradients, scores or labels.

    Searches that rely on less are then tried on the most suspect images. If one does better, the
    model misleads the first search, and it goes on to every image that still stands.
    """

    name: ClassVar[str] = "cascade"
    takes_largest_first: ClassVar[bool] = True

    def stages(self, model: ModelTraits) -> list[Stage]:
        common: dict[str, Any] = self.model_dump(include={"norm", "eps", "target", "stop"})
        square, by_labels = Square(queries=_SQUARE_QUERIES, **common), RayS(**common)
        if model.access == "labels":
            return [Stage(by_labels)]
        if model.access == "scores":
            return [
                Stage(square),
                Stage(by_labels, "blind"),
                Stage(RayS(queries=4 * _SPOT_QUERIES, **common), round=Round.SPOT_CHECK),
                Stage(by_labels, "outdid", Round.FOLLOW_UP),
            ]
        smoothed = SmoothedPGD(**common)
        return [
            Stage(AdaptiveAPGD(**common)),
            Stage(smoothed, "always" if model.is_random else "blind"),
            Stage(square, "blind"),
            Stage(by_labels, "blind"),
            Stage(SmoothedPGD(steps=_SPOT_STEPS, **common), round=Round.SPOT_CHECK),
            Stage(Square(queries=_SPOT_QUERIES, **common), round=Round.SPOT_CHECK),
            Stage(APGD(**common), round=Round.FOLLOW_UP),
            Stage(smoothed, "outdid", Round.FOLLOW_UP),
            Stage(square, "outdid", Round.FOLLOW_UP),
            Stage(by_labels, "blind", Round.FOLLOW_UP),
        ]
