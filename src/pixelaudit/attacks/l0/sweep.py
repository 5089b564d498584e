"""What the attacks on a few pixels share: corner colours, long sweeps and setting pixels."""

from collections.abc import Callable

import torch
from torch import Tensor

from pixelaudit.core.arrays import corner_colours
from pixelaudit.core.outcome import StopReason
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle, Scores

_PER_CALL = 256


def palette_for(images: Tensor) -> Tensor:
    """The corners of the colour cube, as uint8 (corners, C)."""
    return torch.from_numpy(corner_colours(images.shape[-1])).to(images.device)


def sweep(
    oracle: Oracle, base: Tensor, positions: Tensor, colours: Tensor,
    loss_of: Callable[[Scores], Tensor],
) -> Tensor:  # fmt: skip
    """The loss of each one-pixel edit (N, Q). It asks in parts, so that a success ends it early."""
    parts = zip(*(torch.split(part, _PER_CALL, 1) for part in (positions, colours)), strict=True)
    losses = torch.cat([loss_of(oracle.scores_of_edits(base, *part)) for part in parts], 1)
    return losses.where(positions >= 0, torch.inf)


def add_greedily(
    oracle: Oracle, batch: Batch, positions: Tensor, colours: Tensor, count: int
) -> None:
    """Sweeps the pixels (N, Q) `count` times, and keeps the best of each sweep for the next."""
    base = batch.images.clone()
    rows = torch.arange(len(batch), device=base.device)[:, None]
    for _ in range(count):
        margins = sweep(oracle, base, positions, colours, lambda scores: scores.margin)
        best = rows, margins.argmin(1, keepdim=True)
        set_pixels(base, positions[best], colours[best])
        positions = positions.where(positions != positions[best], -1)
        oracle.stop((positions < 0).all(1), StopReason.TRIED_ALL)
    oracle.stop(oracle.active, StopReason.TRIED_ALL)


def set_pixels(images: Tensor, positions: Tensor, colours: Tensor) -> None:
    """In place, for positions (N, Q). A negative position sets nothing."""
    rows, columns = (positions >= 0).nonzero().T
    images.flatten(1, 2)[rows, positions[rows, columns]] = colours[rows, columns]


def marked_positions(mask: Tensor) -> Tensor:
    """The positions where each row of a mask is set, in order, and then -1."""
    order = mask.byte().argsort(dim=1, descending=True, stable=True)[
        :, : max(int(mask.sum(1).max()), 1)
    ]
    return order.where(mask.gather(1, order), -1)
