"""The Square attack (Andriushchenko et al.): a random search from scores alone."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from pixelaudit.attacks.base import Access, LpAttack
from pixelaudit.attacks.boundary import random_signs
from pixelaudit.attacks.lp.textures import Textures, unit
from pixelaudit.core.threat import TINY, in_range, per_image, total
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

Loss = Callable[[Tensor], Tensor]

# L-inf. The estimated gradient, scaled to a root mean square of this, is added to each texture.
_GRADIENT_WEIGHT = 0.7
# On a plateau the squares grow by this factor, and otherwise they shrink back.
_PLATEAU_GROWTH, _MOST_ENLARGEMENT = 1.1, 16
# L2. A step is a share of the radius, and adapts so that this share of the steps is kept.
_FIRST_STEP, _LEAST_STEP, _KEPT_SHARE, _ADAPTATION = 0.6, 0.03, 0.25, 0.08


class Square(LpAttack):
    """Changes one random square at a time, and keeps the change unless it raises the loss.

    The paper's squares are of one colour. These hold stripes, of the frequencies that the model
    was seen to respond to.
    """

    name: ClassVar[str] = "square"
    access: ClassVar[Access] = "scores"

    def run(self, oracle: Oracle, batch: Batch) -> None:
        def loss_at(delta: Tensor) -> Tensor:
            logits, margin = oracle.scores(delta)
            if not batch.criterion.is_targeted:
                return margin
            return batch.criterion.log_odds(logits).where(margin < torch.inf, torch.inf)

        search = _search_linf if self.norm == "linf" else _search_l2
        search(loss_at, batch)


def _search_linf(loss_at: Loss, batch: Batch) -> None:
    clean, radius, textures = batch.clean, batch.threat_model.radius, Textures(batch)
    _, _, width, channels = clean.shape
    signs = random_signs(batch.random, 1, width, channels).expand_as(clean)
    lowest = loss_at(in_range(signs * radius, clean))
    descent, enlargement = torch.zeros_like(clean), clean.new_ones(len(batch))
    while True:
        texture = textures.draw(enlargement)
        lean = unit(descent) * (_GRADIENT_WEIGHT * clean[0].numel() ** 0.5)
        tried = texture._replace(wave=texture.wave + lean).painted_on(signs)
        loss = loss_at(in_range(tried * radius, clean))
        # Kept or not, each query is an equation for the gradient: a step of Kaczmarz's method.
        change = tried - signs
        length = total(change.square()).sqrt().clamp_min(TINY)
        surprise = (_gain(lowest, loss) - total(change * descent)) / length
        descent += change * per_image(surprise / length)
        textures.learn(surprise.abs(), loss.isfinite())
        enlargement = _enlarged(enlargement, loss == lowest)
        signs, lowest = tried.where(per_image(loss <= lowest), signs), lowest.minimum(loss)


def _search_l2(loss_at: Loss, batch: Batch) -> None:
    clean, radius, textures = batch.clean, batch.threat_model.radius, Textures(batch)

    def loss_along(direction: Tensor) -> Tensor:
        # What the range of the pixels cuts off goes to the other values.
        return loss_at(unit(in_range(direction * radius, clean)) * radius)

    direction = unit(textures.draw().wave)
    lowest = loss_along(direction)
    enlargement = clean.new_ones(len(batch))
    step = enlargement * _FIRST_STEP
    while True:
        tried = textures.draw(enlargement).added_to(direction, step)
        loss = loss_along(tried)
        is_kept = loss <= lowest
        textures.learn(_gain(lowest, loss).clamp_min(0) / step, loss.isfinite())
        step = (step * (_ADAPTATION * (is_kept.float() - _KEPT_SHARE)).exp()).clamp(_LEAST_STEP, 1)
        direction, lowest = tried.where(per_image(is_kept), direction), lowest.minimum(loss)


def _gain(before: Tensor, after: Tensor) -> Tensor:
    """A loss is infinite if the model gave no usable scores, which teaches nothing."""
    return (before - after).float().nan_to_num(0, 0, 0)


def _enlarged(enlargement: Tensor, is_tie: Tensor) -> Tensor:
    factor = torch.where(is_tie, _PLATEAU_GROWTH, 1 / _PLATEAU_GROWTH)
    return (enlargement * factor).clamp(1, _MOST_ENLARGEMENT)
