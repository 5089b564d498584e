"""The smallest perturbation in L2, by Fast Minimum-Norm (Pintor et al.) among 8-bit images."""

from functools import partial
from typing import ClassVar

import torch

from pixelaudit.attacks.base import MinimalLpAttack, Shape
from pixelaudit.attacks.lp.shrink import shrink_l2
from pixelaudit.core.threat import TINY
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_MOST_RIVALS = 9


class MinL2(MinimalLpAttack):
    """Without a target, up to a tenth of the steps go on choosing the class to aim for."""

    name: ClassVar[str] = "min-l2"

    def default_queries(self, shape: Shape) -> int:
        return self.steps

    def run(self, oracle: Oracle, batch: Batch) -> None:
        steps, zero = min(self.steps, oracle.query_cap), batch.clean * 0
        nearest = batch.nearest_rivals()[:, : min(_MOST_RIVALS, steps // 10)]
        if self.target is not None or nearest.shape[1] < 2:
            shrink_l2(oracle, batch, zero, steps, batch.criterion.margin)
            return
        # The runner-up is often not the class whose boundary is nearest.
        distances = []
        for rivals in nearest.T:
            loss_of = partial(batch.criterion.log_odds, rivals=rivals)
            loss, _, gradient = oracle.value_and_grad(zero, loss_of, is_rounded=False)
            distances.append(
                (loss + oracle.lead) / batch.threat_model.size(gradient).clamp_min(TINY)
            )
        chosen = nearest.gather(1, torch.stack(distances, 1).argmin(1, keepdim=True))[:, 0]
        loss_of = partial(batch.criterion.log_odds, rivals=chosen)
        shrink_l2(oracle, batch, zero, steps - len(distances), loss_of)
