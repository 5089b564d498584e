"""Descent on gradients that are estimated from scores. It is a stage of `cascade`."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from pydantic import PositiveInt
from scipy.linalg import hadamard
from torch import Tensor

from pixelaudit.attacks.base import Access, LpAttack, Shape
from pixelaudit.core.outcome import StopReason
from pixelaudit.core.threat import per_image, total
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_RIVALS, _AIMS = 9, 3
# After each estimate, an image goes on if it falls short by less than this share of its gain.
_NEAR = (0.5, 0.1, 0, 0, 0, 0, 0, 0)
# Noise makes an estimate promise more than it gives. Below this share of the promise, an image gets
# larger probes and more patience.
_KEPT_PROMISE, _LARGE_AMPLITUDE = 0.6, 8
_NEAR_IN_NOISE = (4, 1, 0.6, 0.4, 0.3, 0.2, 0.1, 0)
_NEW_SHARES = (0.25, 0.5, 0.8)  # how much of the direction the newest estimate may make up
_MEMORY = 3  # estimates in the running average
_MOST_DEVIATIONS = 5
_VALUES_AT_ONCE, _TINY = 2**23, 256


class EstimatedGradients(LpAttack):
    """Takes as many queries for a gradient as the image has values, so it suits small images.

    There it gets close to a white-box attack at small budgets, which a random search does not.
    Each probe moves a whole channel by `amplitude` levels, in a pattern of a Hadamard matrix. That
    stands out from noise and rounding far better than one value at a time.
    """

    name: ClassVar[str] = "estimated-gradients"
    access: ClassVar[Access] = "scores"

    amplitude: PositiveInt = 2

    def most_cells(self, side: int) -> int:
        return side  # each takes a probe

    def default_queries(self, shape: Shape) -> int:
        return len(_NEAR) * (probes_for(shape) + _AIMS * len(_NEW_SHARES))

    def run(self, oracle: Oracle, batch: Batch) -> None:
        clean, threat, criterion = batch.clean, batch.threat_model, batch.criterion
        rivals = None if criterion.is_targeted else batch.nearest_rivals()[:, :_RIVALS]

        def losses_of(logits: Tensor) -> Tensor:
            """(N, Q, aims), for logits (N, Q, classes)."""
            if rivals is None:
                return criterion.log_odds(logits)[..., None]
            return torch.stack([criterion.log_odds(logits, rival) for rival in rivals.T], 2)

        def step_along(slopes: Tensor) -> Tensor:
            return threat.project(threat.steepest(slopes) * -threat.radius, clean)

        best, start = clean * 0, criterion.margin(batch.logits)
        closest, rows = start, torch.arange(len(batch), device=clean.device)
        amplitude = torch.full_like(clean[:, 0, 0, 0], self.amplitude)
        for turn, nears in enumerate(zip(_NEAR, _NEAR_IN_NOISE, strict=True)):
            newest = estimate_slopes(oracle, batch, clean + best.round(), amplitude, losses_of)
            if turn == 0:  # the classes that a straight line brings closest
                reach = torch.stack([total(step_along(g) * g) for g in newest.unbind(1)], 1)
                promised = losses_of(batch.logits[:, None])[:, 0] + reach
                aims = promised.argsort(1)[:, :_AIMS]
                average = newest[rows[:, None], aims]
            newest = newest[rows[:, None], aims]
            for share in _NEW_SHARES if turn else (1,):
                for slopes in average.lerp(newest, share).unbind(1):
                    margin = oracle.scores(delta := step_along(slopes)).margin
                    best = delta.where(per_image(margin < closest), best)
                    closest = closest.minimum(margin)
            gain = start - closest
            if turn == 0:
                is_noisy = gain < _KEPT_PROMISE * (start - promised.amin(1))
                amplitude = amplitude.masked_fill(is_noisy, _LARGE_AMPLITUDE)
            average = average.lerp(newest, 1 / min(turn + 1, _MEMORY))
            is_far = closest >= torch.where(is_noisy, nears[1], nears[0]) * gain
            # With its rivals hidden, any gain at all may be most of the way.
            is_far = (gain <= 0).where(batch.is_rival_hidden & (turn < _MEMORY), is_far)
            # A random model may have been wrong once, and not often enough for an example.
            is_done = closest < (-math.inf if self.stops_at_success else 0)
            oracle.stop(is_far | is_done, StopReason.GAVE_UP)


def estimate_slopes(
    oracle: Oracle, batch: Batch, centre: Tensor, amplitude: Tensor,
    losses_of: Callable[[Tensor], Tensor],
) -> Tensor:  # fmt: skip
    """(N, losses, H, W, C). `losses_of` takes logits (N, Q, classes), and gives (N, Q, losses)."""
    count, height, width, channels = centre.shape
    amplitude = amplitude[:, None, None]
    centre = centre.flatten(1, 2).clamp(amplitude, 255 - amplitude)
    # Without random signs the patterns are stripes and checks, to which a network reacts.
    signs = 2 * batch.random.integers(2, height * width).float() - 1
    patterns = _patterns(height * width).to(centre)
    slopes = []
    for channel in range(channels):
        losses = []
        for part in torch.split(patterns, max(_VALUES_AT_ONCE // centre.numel(), 1)):
            images = centre[:, None].repeat(1, len(part), 1, 1)
            images[..., channel].addcmul_(signs[:, None] * amplitude, part)
            logits = oracle.probe(images.view(count, -1, height, width, channels))
            losses.append(losses_of(logits).float().clamp(-1e6, 1e6))
        moves = _without_outliers(torch.cat(losses, 1))
        slopes.append(moves.mT @ patterns * signs[:, None] / (amplitude * len(patterns)))
    return torch.stack(slopes, 3).view(count, -1, height, width, channels)


def _without_outliers(losses: Tensor) -> Tensor:
    """Centred. A probe that changes the answer makes top-k scores jump, and drowns the rest."""
    moves = losses - losses.median(1, keepdim=True).values
    limit = _MOST_DEVIATIONS * moves.abs().median(1, keepdim=True).values
    moves = moves.clamp(-limit, limit).where(limit > 0, moves)
    return moves - moves.mean(1, keepdim=True)


def probes_for(shape: Shape) -> int:
    """For one estimate."""
    height, width, channels = shape
    return channels * _order(height * width)


def _order(positions: int) -> int:
    """A power of two. On a tiny image it spares the column of ones, which is lost with the mean."""
    return 1 << (positions if positions < _TINY else positions - 1).bit_length()


def _patterns(positions: int) -> Tensor:
    """(probes, positions)."""
    return torch.from_numpy(hadamard(_order(positions), np.int8)[:, -positions:])
