"""The smallest change in L2, by Fast Minimum-Norm (Pintor et al.) among 8-bit images."""

import math
from typing import ClassVar

from pixelaudit.attacks.base import Shape
from pixelaudit.attacks.faint.base import MinimalAttack, Steps
from pixelaudit.attacks.faint.norms import EUCLID, TINY
from pixelaudit.attacks.faint.rows import Look, Looks, Rows
from pixelaudit.attacks.faint.shrink import shrink_l2
from pixelaudit.core.threat import ThreatModel, threat_model

_MOST_RIVALS = 9


class MinL2(MinimalAttack):
    """Without a target, up to a tenth of the steps go on choosing the class to aim for."""

    name: ClassVar[str] = "min-l2"

    steps: Steps = 100

    @property
    def threat_model(self) -> ThreatModel:
        return threat_model("l2", None)

    def default_queries(self, shape: Shape) -> int:
        return self.steps

    def descend(self, rows: Rows) -> Looks:
        steps = min(self.steps, self.queries or self.steps)
        rivals = min(_MOST_RIVALS, steps // 10, rows.nearest.shape[1])
        rows.change = rows.low * 0
        if self.target is None and rivals > 1:
            yield from self._choose_rival(rows, rivals)
            steps -= rivals
        yield from shrink_l2(rows, steps)

    def _choose_rival(self, rows: Rows, rivals: int) -> Looks:
        """The runner-up is often not the class whose boundary is nearest."""
        rows.shortest, rows.chosen = rows.each(math.inf), rows.rivals
        for place in range(rivals):
            rows.aim_at(place)
            yield Look(rows.change)
            distance = (rows.loss + rows.lead) / EUCLID.size(rows.gradient).clamp_min(TINY)
            rows.chosen = rows.rivals.where((distance < rows.shortest).view(-1, 1), rows.chosen)
            rows.shortest = rows.shortest.minimum(distance)
        rows.rivals = rows.chosen
