"""Makes the examples that hardening learns from, fresh for each batch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pixelaudit.attacks import PGD, Attack
from pixelaudit.attacks.base import LpAttack
from pixelaudit.oracle.batch import Streams

_PGD_STEPS = 5
# Each planted pixel teaches the same lesson, so an image gets more than the attack would change.
_EXTRA_PIXELS = 15


def with_pixels(images: Tensor, slopes: Tensor, pixels: int, rng: np.random.Generator) -> Tensor:
    """Images (N, H, W, C) with some pixels set to corner colours, half where the loss is steep.

    A full search would cost hundreds of passes for each; this reuses the clean pass's gradient.
    """
    flat, slopes = images.flatten(1, 2), slopes.flatten(1, 2)
    count, positions, channels = flat.shape
    most = min(pixels + _EXTRA_PIXELS, max(positions // 16, pixels))
    harmful = (slopes > 0) * 255.0
    gain = ((harmful - flat) * slopes).sum(2).clamp_min(1e-30)
    # With Gumbel noise, the top few are a draw in proportion to the cube of the gain.
    odds = 3 * gain.log() + gain.new_tensor(rng.gumbel(size=gain.shape))
    aimed = odds.topk(-(-most // 2)).indices
    anywhere = gain.new_tensor(rng.random(gain.shape)).scatter(1, aimed, -1).topk(most // 2).indices
    corners = flat.new_tensor(rng.integers(2, size=(count, most // 2, channels)) * 255)
    places = torch.cat([aimed, anywhere], 1)[..., None].expand(-1, -1, channels)
    colours = torch.cat([harmful.gather(1, places[:, : aimed.shape[1]]), corners], 1)
    return flat.scatter(1, places, colours).view(images.shape)


def with_lp_perturbation(
    images: Tensor, slopes_at: Callable[[Tensor], Tensor], attack: Attack, rng: np.random.Generator
) -> Tensor:
    """PGD within the attack's budget, with its steps if it names any."""
    assert isinstance(attack, LpAttack)
    pgd = PGD(norm=attack.norm, eps=attack.eps, steps=_PGD_STEPS)
    if isinstance(attack, PGD) and "steps" in attack.model_fields_set:
        pgd = attack
    random = Streams(torch.from_numpy(rng.integers(2**62, size=len(images))).to(images.device))
    return images + pgd.descend(images, random, lambda delta: -slopes_at(images + delta))
