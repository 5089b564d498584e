"""The Square attack (Andriushchenko et al.): a random search from scores alone."""

import math
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from pixelaudit.attacks.base import Access, LpAttack
from pixelaudit.attacks.boundary import random_signs
from pixelaudit.attacks.lp.textures import Textures, live_rows, unit
from pixelaudit.core.threat import TINY, in_range, per_image, total
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

Loss = Callable[[Tensor, Tensor], Tensor]  # of some rows, and a perturbation for each of them

# L-inf. The estimated gradient, scaled to a root mean square of this, is added to each texture.
_GRADIENT_WEIGHT = 0.7
# On a plateau the squares grow by this factor, and otherwise they shrink back.
_PLATEAU_GROWTH, _MOST_ENLARGEMENT = 1.1, 16
# L2. A step is a share of the radius, and adapts so that this share of the steps is kept.
_FIRST_STEP, _LEAST_STEP, _KEPT_SHARE, _ADAPTATION = 0.6, 0.03, 0.2, 0.08


class Square(LpAttack):
    """Changes one random square at a time, and keeps the change unless it raises the loss.

    The paper's squares are of one colour. These hold stripes, of the frequencies that the model
    was seen to respond to.
    """

    name: ClassVar[str] = "square"
    access: ClassVar[Access] = "scores"

    def run(self, oracle: Oracle, batch: Batch) -> None:
        deltas = torch.zeros_like(batch.clean)

        def loss_at(live: Tensor, delta: Tensor) -> Tensor:
            logits, margin = oracle.scores(deltas.index_copy_(0, live, delta))
            if not batch.criterion.is_targeted:
                return margin[live]
            return batch.criterion.log_odds(logits).where(margin < torch.inf, torch.inf)[live]

        search = _search_linf if self.norm == "linf" else _search_l2
        search(oracle, batch, loss_at)


def _search_linf(oracle: Oracle, batch: Batch, loss_at: Loss) -> None:
    clean, radius, textures = batch.clean, batch.threat_model.radius, Textures(batch)
    count, height, width, channels = clean.shape
    signs = random_signs(batch.random, 1, width, channels).repeat(1, height, 1, 1)
    lowest = loss_at(torch.arange(count, device=clean.device), in_range(signs * radius, clean))
    descent, enlargement = torch.zeros_like(clean), clean.new_ones(count)
    while len(live := live_rows(oracle)):
        texture, current, before = textures.draw(live, enlargement), signs[live], lowest[live]
        lean = unit(descent[live]) * (_GRADIENT_WEIGHT * math.sqrt(height * width * channels))
        tried = texture._replace(wave=texture.wave + lean).painted_on(current)
        loss = loss_at(live, in_range(tried * radius, clean[live]))

        # Kept or not, each query is an equation for the gradient: a step of Kaczmarz's method.
        change = unit(tried - current)
        length = total(change * (tried - current)).clamp_min(TINY)
        surprise = _gain(before, loss) / length - total(change * descent[live])
        descent[live] += change * per_image(surprise)
        textures.learn(live, surprise.abs())

        growth = torch.where(loss == before, _PLATEAU_GROWTH, 1 / _PLATEAU_GROWTH)
        enlargement[live] = (enlargement[live] * growth).clamp(1, _MOST_ENLARGEMENT)
        signs[live] = tried.where(per_image(loss <= before), current)
        lowest[live] = before.minimum(loss)


def _search_l2(oracle: Oracle, batch: Batch, loss_at: Loss) -> None:
    clean, radius, textures = batch.clean, batch.threat_model.radius, Textures(batch)
    direction, step = torch.zeros_like(clean), clean.new_full((len(batch),), _FIRST_STEP)
    lowest = torch.full_like(batch.logits[:, 0], torch.inf)
    while len(live := live_rows(oracle)):
        current, before = direction[live], lowest[live]
        tried = textures.draw(live).added_to(current, step[live])
        # What the range of the pixels cuts off goes to the other values.
        loss = loss_at(live, unit(in_range(tried * radius, clean[live])) * radius)

        is_kept = loss <= before  # so on a plateau the steps grow
        textures.learn(live, _gain(before, loss).clamp_min(0) / step[live])
        adaptation = (_ADAPTATION * (is_kept.float() - _KEPT_SHARE)).exp()
        step[live] = (step[live] * adaptation).clamp(_LEAST_STEP, 1)
        direction[live] = tried.where(per_image(is_kept), current)
        lowest[live] = before.minimum(loss)


def _gain(before: Tensor, after: Tensor) -> Tensor:
    """A loss is infinite if the model gave no usable scores, which teaches nothing."""
    return (before - after).float().nan_to_num(0, 0, 0)
