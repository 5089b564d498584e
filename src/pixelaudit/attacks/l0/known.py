"""Tries pixels that have worked before: on another image, or within a larger budget."""

from typing import ClassVar

import numpy as np
import torch

from pixelaudit.attacks.base import L0Attack
from pixelaudit.attacks.l0.sweep import add_greedily
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle


class KnownPixels(L0Attack):
    """A stage of `pixel`. It takes each image's hints, and so is no attack by itself."""

    name: ClassVar[str] = "known-pixels"

    @property
    def edits_one_pixel(self) -> bool:
        return True

    def run(self, oracle: Oracle, batch: Batch) -> None:
        known = [hints for hints in batch.hints if hints is not None]
        table = np.full((len(batch), max(map(len, known)), 1 + batch.images.shape[3]), -1)
        for row, hints in zip(table, known, strict=True):
            row[: len(hints)] = hints
        pixels = torch.from_numpy(table).to(batch.images.device)
        add_greedily(oracle, batch, pixels[..., 0], pixels[..., 1:].byte(), self.pixels)
