"""AutoAttack (Croce and Hein): the standard ensemble, from a package of the authors' code."""

import sys
from functools import partial
from typing import ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from pixelaudit.attacks.base import Shape
from pixelaudit.attacks.lp.bridge import THEIR_NORMS, BridgedAttack, Member, own_random_state
from pixelaudit.core.errors import as_input_error, require_extra

_MOST_RIVALS = 9


class AutoAttack(BridgedAttack):
    """APGD on cross-entropy, targeted APGD, targeted FAB and Square, with the authors' settings.

    The targeted DLR loss needs four classes. With three the untargeted one takes its place, and
    with two that member is left out.
    """

    name: ClassVar[str] = "autoattack"

    @model_validator(mode="after")
    def _is_standard(self) -> Self:
        if self.target is not None or self.queries is not None:
            raise ValueError("the standard ensemble is untargeted, and sets its own queries")
        return self

    def check_fits(self, shape: Shape) -> None:
        require_extra("autoattack", "pyautoattack")
        super().check_fits(shape)
        from pyautoattack.square import SquareAttack

        # In L2 its Square cannot tile some sizes, such as 24x24, and would fail late in a run.
        height, width, channels = shape
        square = SquareAttack(
            lambda _: torch.eye(1, 2),
            norm=THEIR_NORMS[self.norm],
            eps=self.eps,
            n_queries=2,
            seed=0,
        )
        problem = f"the Square attack of {self} fails on {height}x{width} images"
        advice = "apgd and square test the same budget"
        with as_input_error(problem, Exception, advice=advice), own_random_state(0):
            square.perturb(torch.zeros(1, channels, height, width), torch.zeros(1).long())

    def default_queries(self, shape: Shape) -> int:
        # 100 steps for each run of APGD and of FAB, which makes two passes a step; 5,000 for
        # Square; and the package's own checks.
        return 8000

    def members(self, classes: int) -> list[Member]:
        on_dlr = {2: [], 3: ["apgd-dlr"]}.get(classes, ["apgd-t"])
        rivals = min(classes - 1, _MOST_RIVALS)
        return [partial(self._member, n, rivals) for n in ("apgd-ce", *on_dlr, "fab-t", "square")]

    def _member(
        self, name: str, rivals: int, model: torch.nn.Module, images: Tensor, labels: Tensor,
        seed: int,
    ) -> Tensor:  # fmt: skip
        import pyautoattack

        ensemble = pyautoattack.AutoAttack(
            model, norm=THEIR_NORMS[self.norm], eps=self.threat_model.radius / 255, seed=seed,
            device=images.device, version="standard",
        )  # fmt: skip
        ensemble.attacks_to_run = [name]
        ensemble.apgd_targeted.n_target_classes = ensemble.fab.n_target_classes = rivals
        # It warns of what our own checks cover, and one of its checks unsets a debugger's trace.
        was_disabled, trace = ensemble.logger.disabled, sys.gettrace()
        try:
            ensemble.logger.disabled = True
            found: Tensor = ensemble.run_standard_evaluation(
                images, labels, batch_size=len(images)
            )[0]
        finally:
            ensemble.logger.disabled = was_disabled
            sys.settrace(trace)
        return found
