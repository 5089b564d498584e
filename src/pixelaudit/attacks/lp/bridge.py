"""Runs another library's attack on the oracle, which still confirms every example."""

import io
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from pixelaudit.attacks.base import LpAttack
from pixelaudit.core.errors import InputError, as_input_error
from pixelaudit.core.outcome import StopReason
from pixelaudit.core.rule import Rule
from pixelaudit.core.threat import TINY, per_image
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

# From a module, images (N, C, H, W) in 0..1, their labels or targets, and a seed, to new images.
Member = Callable[[torch.nn.Module, Tensor, Tensor, int], Tensor]
THEIR_NORMS = {"linf": "Linf", "l2": "L2"}


class BridgedAttack(LpAttack):
    """Each member gets the images that still stand, also those fooled only before rounding."""

    needs_float32: ClassVar[bool] = True  # other libraries decide success from their own logits

    def members(self, classes: int) -> list[Member]:
        raise NotImplementedError

    def check_rule(self, rule: Rule, has_region: bool) -> None:
        if has_region or self.confidence or not rule.is_argmax:
            raise InputError(
                f"{self.name} changes the whole image until another class is highest, so it takes "
                "no region, confidence, threshold or top k: use cascade"
            )

    def run(self, oracle: Oracle, batch: Batch) -> None:
        clean, threat = batch.clean, batch.threat_model
        model = _OracleModule(oracle, f"{self} needs more than {oracle.query_cap:,} queries")
        for member in self.members(batch.logits.shape[1]):
            if not (rows := oracle.active).any():
                return
            images = (clean[rows] / 255).permute(0, 3, 1, 2).contiguous()
            seed = int(batch.random.integers(2**31)[rows][0])
            with (
                as_input_error(f"{self} failed", Exception),
                own_random_state(seed),
                redirect_stdout(io.StringIO()),
                torch.enable_grad(),
            ):
                found = member(model, images, batch.criterion.classes[rows], seed).detach()
                delta = torch.zeros_like(clean)
                delta[rows] = (found.float().permute(0, 2, 3, 1) * 255 - clean[rows]).nan_to_num()
            # Dividing by 255 leaves dust, which must not be stretched below.
            delta = threat.project(delta * (delta.abs() > 1e-4), clean)
            is_fooled = oracle.scores(delta).margin < 0
            # Rounding undoes an example that lies on the boundary, and a longer one may hold.
            longest = delta * per_image(threat.radius / threat.size(delta).clamp_min(TINY))
            is_fooled |= (
                oracle.scores(threat.project(longest, clean), delta.any((1, 2, 3))).margin < 0
            )
            if not self.stops_at_success:
                oracle.stop(is_fooled, StopReason.LAST_STEP)


class _OracleModule(torch.nn.Module):
    def __init__(self, oracle: Oracle, over_budget: str) -> None:
        super().__init__()
        self._oracle, self._over_budget = oracle, over_budget
        # Libraries read the device from a parameter.
        self.marker = torch.nn.Parameter(oracle.batch.logits.new_zeros(1), requires_grad=False)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if not torch.is_grad_enabled() or not images.requires_grad:
            return self._logits(images.detach())
        logits: Tensor = _InputGradient.apply(images, self._logits)
        return logits

    def _logits(self, images: Tensor) -> Tensor:
        oracle = self._oracle
        if not len(images):
            return oracle.batch.logits[:0].float()
        # A search that is cut short has nothing to hand in, and must not read as robustness.
        if (oracle.remaining[oracle.active] <= 2).any():
            raise InputError(f"{self._over_budget} for each image: raise its `queries`")
        return oracle.forward(images.permute(0, 2, 3, 1) * 255).float()


class _InputGradient(torch.autograd.Function):
    """Keeps a library's `backward()` from reaching the user's weights."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, logits_of: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.enable_grad():
            ctx.images = images.detach().requires_grad_()
            ctx.logits = logits_of(ctx.images)
        logits: Tensor = ctx.logits.detach().clone()
        return logits

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None]:
        [gradient] = torch.autograd.grad(ctx.logits, ctx.images, slopes, retain_graph=True)
        return gradient.nan_to_num(0, 0, 0).contiguous(), None


@contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """Other libraries draw from the global generators, and seed them."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(gpus):
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
