"""Projected descent on gradients that are averaged over noise. It is a stage of `cascade`."""

from typing import ClassVar

from pixelaudit.attacks.base import LpAttack, Shape, Steps
from pixelaudit.core.threat import TINY, per_image, total
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_NOISE = 4  # grey levels, or the L-inf radius if that is more
_STEPS_BETWEEN_CHECKS = 5


class SmoothedPGD(LpAttack):
    """Expectation over transformation: the average sees through a jagged or random loss."""

    name: ClassVar[str] = "smoothed-pgd"

    steps: Steps = 300

    def default_queries(self, shape: Shape) -> int:
        return self.steps + self.steps // _STEPS_BETWEEN_CHECKS

    def run(self, oracle: Oracle, batch: Batch) -> None:
        clean, threat = batch.clean, batch.threat_model
        noise = max(_NOISE, threat.radius if self.norm == "linf" else 0)
        delta = average = clean * 0
        for step in range(1, self.steps + 1):
            jitter = (batch.random.uniform(*clean.shape[1:]) * 2 - 1) * noise
            gradient = oracle.value_and_grad(
                delta + jitter, batch.criterion.log_odds, is_rounded=False
            ).gradient
            scaled = gradient / per_image(total(gradient.abs()).clamp_min(TINY))
            average = average + scaled * step  # later ones were taken nearer to the end
            size = threat.radius * (1 - (step - 1) / self.steps) / 2
            delta = threat.project(delta - threat.steepest(average) * size, clean)
            if step % _STEPS_BETWEEN_CHECKS == 0:
                oracle.scores(delta)
