"""`pixels=min`: add pixels until the model is fooled, then take away as many as possible."""

import math

import torch
from torch import Tensor

from pixelaudit.attacks.l0.pixel import constants as c
from pixelaudit.attacks.l0.pixel.search import SwapSearch
from pixelaudit.attacks.l0.sweep import marked_positions, set_pixels, sweep
from pixelaudit.core.outcome import StopReason
from pixelaudit.core.threat import per_image
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.edits import colours_at, differing
from pixelaudit.oracle.oracle import Oracle

# Pruning an example takes about this many queries for each pixel, and a few more.
_PRUNING_QUERIES, _SPARE_QUERIES = 3, 24


def fewest_pixels(
    oracle: Oracle, batch: Batch, search: SwapSearch, effort: int, give_up: bool
) -> None:
    best, area = batch.images.clone(), batch.images.shape[1] * batch.images.shape[2]

    def try_round(pixels: Tensor, rows: Tensor) -> Tensor:
        """Returns the rows that succeed, whose examples are then in `best`."""
        base, margins, (positions, colours) = search.round(pixels, rows)
        lowest, column = margins.min(1, keepdim=True)
        found = lowest[:, 0] < 0
        best[found] = base[found]
        colour = colours.take_along_dim(column[..., None], 1)
        set_pixels(best, positions.gather(1, column).where(lowest < 0, -1), colour)
        return found

    pixels, is_growing = torch.ones_like(oracle.remaining), oracle.active
    while (is_growing := is_growing & oracle.active).any():
        is_growing = is_growing & ~try_round(pixels, is_growing)
        pixels = (pixels + (c.GROWTH * pixels).round().long().clamp_min(1)).clamp_max(area)

    worth = _prune(oracle, batch, best, oracle.active)
    is_searching = is_new = oracle.active
    has_shrunk = torch.zeros_like(is_new)
    while True:
        pixels = differing(best, batch.images).sum(1) - 1
        if (is_new := is_new & (pixels > 0)).any():
            search.shrink(is_new, best, worth.where(~has_shrunk[:, None], math.nan))
        # Whatever is found must still be pruned within the budget.
        has_room = oracle.remaining > _PRUNING_QUERIES * pixels + _SPARE_QUERIES
        is_searching = is_searching & oracle.active & (pixels > 0) & has_room
        is_searching &= oracle.query_cap - oracle.remaining < effort
        if give_up:
            is_searching &= ~search.stopping.is_hopeless(pixels)
        if not is_searching.any():
            break
        is_new = try_round(pixels, is_searching)
        has_shrunk |= is_new
    _prune(oracle, batch, best, has_shrunk)
    oracle.stop(oracle.active, StopReason.PRUNED)


def _prune(oracle: Oracle, batch: Batch, examples: Tensor, rows: Tensor) -> Tensor:
    """Drops pixels of `examples`, in place, until each is needed. Returns what each is worth."""
    worth = examples.new_full(examples.shape[:3], math.nan, dtype=torch.float32).flatten(1)
    while True:
        is_set = differing(examples, batch.images)
        if not (rows := rows & oracle.active & (is_set.sum(1) > 1)).any():
            return worth
        positions = marked_positions(is_set & rows[:, None])
        clean = colours_at(batch.images, positions)
        margins = sweep(oracle, examples, positions, clean, lambda scores: scores.margin)
        images, columns = (positions >= 0).nonzero().T
        worth[images, positions[images, columns]] = margins[images, columns].float()
        margins, order = margins.sort(dim=1, stable=True)
        spare = positions.gather(1, order).where(margins < 0, -1)
        rows = rows & (spare[:, 0] >= 0)
        _drop_spare(oracle, batch, examples, spare)


def _drop_spare(oracle: Oracle, batch: Batch, examples: Tensor, spare: Tensor) -> None:
    """Each could go alone. Blocks that grow and shrink show how many can go together."""
    clean, columns = (
        colours_at(batch.images, spare),
        torch.arange(spare.shape[1], device=spare.device),
    )
    set_pixels(examples, spare[:, :1], clean[:, :1])
    start, block = torch.ones_like(spare[:, :1]), torch.ones_like(spare[:, :1])
    while (is_going := (start < (spare >= 0).sum(1, keepdim=True)) & (block > 0)).any():
        rest = examples.clone()
        set_pixels(rest, spare.where((columns >= start) & (columns < start + block), -1), clean)
        margin = oracle.scores_of_edits(rest, torch.where(is_going, 0, -1), rest[:, 0, :1]).margin
        examples.copy_(rest.where(per_image(margin < 0), examples))
        start, block = start + block * (margin < 0), torch.where(margin < 0, 2 * block, block // 2)
