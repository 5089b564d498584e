"""Tries every corner colour all over one image."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

from pixelaudit.core.arrays import Flags, Floats, Ints, Pixels, corner_colours
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import ModelError
from pixelaudit.core.logits import confidence_margin
from pixelaudit.engine.prepare import Setup
from pixelaudit.oracle.access import Access
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.edits import Edits

DEFAULT_POSITIONS = 1024
_POSITIONS_PER_CALL = 32


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Arrays are (H, W). With a stride above 1, each block repeats its one probed position."""

    clean: Pixels
    classes: Classes
    label: int  # the model's answer on the clean image
    margin: float  # by how many logits that answer leads
    drop: Floats  # how much of the lead the worst corner colour takes away
    towards: Ints  # the class that then comes closest, or wins
    colour: Pixels  # that colour, as (H, W, C)
    probed: Flags
    stride: int

    @property
    def fools(self) -> Flags:
        """The probed positions at which a corner colour changes the answer."""
        return self.probed & (self.drop > self.margin)


def lattice_size(shape: tuple[int, ...], stride: int) -> tuple[int, int]:
    return -(-shape[0] // stride), -(-shape[1] // stride)


def default_stride(shape: tuple[int, ...]) -> int:
    return next(s for s in count(1) if np.prod(lattice_size(shape, s)) <= DEFAULT_POSITIONS)


def measure(
    setup: Setup, access: Access, stride: int, on_progress: Callable[[int], None]
) -> Sensitivity:
    clean = setup.first
    height, width, channels = clean.shape
    setup.model.require_one_class("a map")
    logits, rule = setup.model.logits(clean[None])[0], setup.model.rule
    label, palette = rule.best(logits), corner_colours(channels)
    rows, columns = (
        np.minimum(np.arange(blocks) * stride + stride // 2, length - 1)
        for blocks, length in zip(lattice_size(clean.shape, stride), (height, width), strict=True)
    )
    positions = (rows[:, None] * width + columns).ravel()

    image, scores, slot, answer = (
        torch.tensor(np.array([value]), device=access.device) for value in (clean, logits, 0, label)
    )
    offsets = None if rule.offsets is None else scores.new_tensor(rule.offsets)
    criterion = Criterion(answer, offsets=offsets)
    access.scorer.load(slot, image, scores)
    margins, rivals = [], []
    for start in range(0, len(positions), _POSITIONS_PER_CALL):
        part = positions[start : start + _POSITIONS_PER_CALL]
        places = slot.new_tensor(part.repeat(len(palette))[:, None])
        colours = image.new_tensor(np.tile(palette, (len(part), 1))[:, None])
        scores = access.scorer.score(
            Edits(image, slot.repeat(len(places)), places, colours), criterion
        )
        margins.append(criterion.margin(scores[None])[0].numpy(force=True))
        rivals.append(scores.index_fill(1, answer, -np.inf).argmax(1).numpy(force=True))
        on_progress(len(part))
    by_corner, rival = (np.concatenate(a).reshape(len(positions), -1) for a in (margins, rivals))
    if np.isnan(by_corner).any():
        raise ModelError("it returned NaN for a changed image")

    block = np.arange(height)[:, None] // stride * len(columns) + np.arange(width) // stride
    worst = by_corner.argmin(axis=1)[block]
    probed = np.zeros((height, width), bool)
    probed.flat[positions] = True
    margin = float(confidence_margin(rule.shifted(logits), label))
    closest = by_corner[block, worst].astype(float)
    # A tie that changes the answer is too small to survive the subtraction.
    drop = np.where(
        closest < 0, np.maximum(margin - closest, np.nextafter(margin, np.inf)), margin - closest
    )
    return Sensitivity(
        clean,
        setup.classes,
        label,
        margin,
        drop,
        rival[block, worst],
        palette[worst],
        probed,
        stride,
    )
