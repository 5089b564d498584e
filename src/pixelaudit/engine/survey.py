"""Tries every corner colour all over one image."""

from collections.abc import Callable
from itertools import count

import numpy as np

from pixelaudit.core.asks import Evaluator, Request
from pixelaudit.core.edits import Candidates, corner_colours
from pixelaudit.core.errors import ModelError
from pixelaudit.core.goal import Goal
from pixelaudit.core.harm import Harm
from pixelaudit.engine.prepare import Setup

DEFAULT_POSITIONS = 1024
_POSITIONS_PER_ASK = 32


def lattice_size(shape: tuple[int, ...], stride: int) -> tuple[int, int]:
    return -(-shape[0] // stride), -(-shape[1] // stride)


def default_stride(shape: tuple[int, ...]) -> int:
    return next(s for s in count(1) if np.prod(lattice_size(shape, s)) <= DEFAULT_POSITIONS)


def survey(
    setup: Setup, evaluator: Evaluator, stride: int, on_progress: Callable[[int], None]
) -> Harm:
    clean = setup.first
    height, width, channels = clean.shape
    logits = setup.model.logits(clean[None])[0]
    goal, palette = Goal(int(logits.argmax())), corner_colours(channels)
    rows, columns = (
        np.minimum(np.arange(blocks) * stride + stride // 2, length - 1)
        for blocks, length in zip(lattice_size(clean.shape, stride), (height, width), strict=True)
    )
    positions = (rows[:, None] * width + columns).ravel()

    margins, rivals = [], []
    for start in range(0, len(positions), _POSITIONS_PER_ASK):
        part = positions[start : start + _POSITIONS_PER_ASK]
        probes = Candidates(
            part.repeat(len(palette))[:, None], np.tile(palette, (len(part), 1))[:, None]
        )
        [scores] = evaluator.score([Request(0, clean, logits, probes, goal)])
        margins.append(goal.margin(scores))
        scores[:, goal.label] = -np.inf
        rivals.append(scores.argmax(axis=1))
        on_progress(start + len(part))
    by_corner, rival = (np.concatenate(a).reshape(len(positions), -1) for a in (margins, rivals))
    if np.isnan(by_corner).any():
        raise ModelError("it returned NaN for a changed image")

    block = np.arange(height)[:, None] // stride * len(columns) + np.arange(width) // stride
    worst = by_corner.argmin(axis=1)[block]
    probed = np.zeros((height, width), bool)
    probed.flat[positions] = True
    margin = float(goal.margin(logits))
    closest = by_corner[block, worst].astype(float)
    # A tie that changes the answer is too small to survive the subtraction.
    drop = np.where(
        closest < 0, np.maximum(margin - closest, np.nextafter(margin, np.inf)), margin - closest
    )
    return Harm(
        clean,
        setup.classes,
        goal.label,
        margin,
        drop,
        rival[block, worst],
        palette[worst],
        probed,
        stride,
    )
