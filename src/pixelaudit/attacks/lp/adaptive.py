"""Auto-PGD that spends its steps where they could succeed. It is the first stage of `cascade`."""

from functools import partial
from typing import ClassVar

from torch import Tensor

from pixelaudit.attacks.base import LpAttack, Shape
from pixelaudit.attacks.lp.apgd import APGD, PROBING_STEPS, Loss, at_smaller_radii, descend
from pixelaudit.attacks.lp.pgd import random_start
from pixelaudit.oracle.batch import Batch, Streams
from pixelaudit.oracle.oracle import Oracle

_RIVALS = 9
# A class is a rival if it is behind by less than this many times the best gain so far.
_REACH = 3
# A probe is followed up if it falls short by less than this share of its gain, or if a straight
# line would have taken it this many times the whole way: the loss is then rough, and slow to fall.
_NEAR, _ROUGH = 0.25, 1.5
_LEGS = (25, 75)
# A leg is followed by another if it falls short by less than so many times its own gain.
_STILL_FALLING = 2
# A miss by less than this share of the clean margin gets one more descent, from a random start.
_HAIR, _RESTART_STEPS = 0.02, 100


class AdaptiveAPGD(LpAttack):
    """Probes cross-entropy and each rival class within reach, and follows up the near misses."""

    name: ClassVar[str] = "adaptive-apgd"

    def default_queries(self, shape: Shape) -> int:
        each = PROBING_STEPS + sum(_LEGS) + _RESTART_STEPS + len(_LEGS) + 2
        smaller = APGD(norm=self.norm, eps=self.eps, rivals=0).query_cap(shape)
        return each * (1 + (_RIVALS if self.target is None else 0)) + smaller

    def usual_queries(self, shape: Shape) -> float:
        return 5 * PROBING_STEPS

    def run(self, oracle: Oracle, batch: Batch) -> None:
        closest = clean = batch.criterion.margin(batch.logits)
        nearest = batch.nearest_rivals().T[: _RIVALS if self.target is None else 0]
        # With two classes, cross-entropy is the one rival's margin.
        aims = [None, *nearest] if len(nearest) > 1 else [None]
        probes = []
        for rivals in aims:
            loss_of = partial(batch.criterion.log_odds, rivals=rivals)
            behind = clean if rivals is None else loss_of(batch.logits)
            rows = oracle.active if rivals is None else behind < _REACH * (clean - closest)
            probe = descend(oracle, batch, loss_of, PROBING_STEPS, rows & (closest >= 0))
            closest = closest.minimum(probe.margin)
            left = probe.margin if rivals is None else probe.loss
            is_near = left < _NEAR * (behind - left)
            # One long descent on a rough loss is enough, and a smooth one needs a rival's alone.
            is_rough = probe.linear_gain > _ROUGH * behind
            if rivals is None:  # with `stop="never"`, a success is still to be made strong
                is_near = is_rough | (left < 0) | (is_near & (len(aims) == 1))
            if is_near.any():
                probes.append((loss_of, probe, left, is_near, rivals is None))
        for loss_of, best, left, rows, is_overall in probes:
            for steps in _LEGS:
                step = batch.threat_model.radius / 2
                best = descend(oracle, batch, loss_of, steps, rows, best.delta, step=step)
                before, left = left, best.margin if is_overall else best.loss
                closest = closest.minimum(best.margin)
                hope = (_STILL_FALLING * (before - left)).maximum(_HAIR * clean)
                rows = rows & (left < hope) & (closest >= 0)
            is_narrow = rows & (left < _HAIR * clean)
            oracle.submit(best.delta, is_narrow)  # low precision may have hidden a success
            self._restart(oracle, batch, loss_of, is_narrow)
        at_smaller_radii(oracle, batch, closest, APGD().steps)

    def _restart(self, oracle: Oracle, batch: Batch, loss_of: Loss, rows: Tensor) -> None:
        # From the start of each stream, which then does not hang on the other images' restarts.
        start = random_start(batch.threat_model, batch.clean, Streams(batch.random.keys))
        descend(oracle, batch, loss_of, _RESTART_STEPS, rows, start)
