"""`pixel_map`: where in one image a single pixel does most harm."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pixelaudit.attacks import Corners
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.core.files import filling
from pixelaudit.core.text import escaped
from pixelaudit.data import open_data
from pixelaudit.engine.check import checked
from pixelaudit.engine.prepare import prepare
from pixelaudit.models import as_model
from pixelaudit.oracle.access import Access, AccessOptions, Evaluator
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.studies.map.measure import Sensitivity, default_stride, lattice_size, measure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class PixelMap(Sensitivity):
    def as_dict(self) -> dict[str, Any]:
        """The main facts, and the most harmful pixel."""
        place = np.unravel_index(
            np.where(self.probed, self.drop, -np.inf).argmax(), self.drop.shape
        )
        return {
            "label": self.classes.name(self.label),
            "margin": self.margin,
            "stride": self.stride,
            "positions": int(self.probed.sum()),
            "positions_that_fool": int(self.fools.sum()),
            "row": int(place[0]),
            "column": int(place[1]),
            "colour": self.colour[place].tolist(),
            "drop": float(self.drop[place]),
            "towards": self.classes.name(int(self.towards[place])),
        }

    def __repr__(self) -> str:
        facts = self.as_dict()
        facts.update({name: escaped(facts[name]) for name in ("label", "towards")})
        return (
            "{label} leads by {margin:.2f} logits; one pixel overturns that at "
            "{positions_that_fool:,} of {positions:,} positions probed.\n"
            "Worst: row {row}, column {column} set to {colour} takes {drop:.2f}, towards {towards}."
        ).format(**facts)

    def figure(self) -> "Figure":
        from pixelaudit.studies.map.plot import draw

        return draw(self)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `map.png` and `map.npz` into a new or empty folder, and return the first."""
        arrays = {name: value for name, value in vars(self).items() if name != "classes"}
        with filling(folder) as path:
            np.savez_compressed(path / "map.npz", **arrays)
            self.figure().savefig(path / "map.png", dpi=110, bbox_inches="tight")
        return path / "map.png"


def pixel_map(
    model: Any,
    image: Any,
    *,
    stride: int | None = None,
    evaluator: Evaluator = "auto",
    bits: int | None = None,
    window: tuple[float, float] | str | None = None,
    allow_chance: bool = False,
    progress: bool = True,
) -> PixelMap:
    """Try each corner colour at every `stride`-th row and column of one image.

    `image` is a uint8 array (H, W, C) or a path. The default stride probes up to 1,024 positions.
    """
    options = AccessOptions(evaluator, precision="float32")
    dataset = open_data(image, bits=bits, window=window)
    if len(dataset) != 1:
        raise InputError(f"a map is of one image, and {dataset.source} holds {len(dataset)}")
    setup = checked(prepare(as_model(model), dataset, [0], []), [0], allow_chance)
    if setup.model.output == "labels":
        raise InputError(f"a map needs scores, and {setup.model.name} gives only its answer")
    shape = setup.first.shape
    stride = default_stride(shape) if stride is None else require_whole("stride", stride)
    positions = math.prod(lattice_size(shape, stride))
    display = ProgressDisplay(positions, progress)
    display.say(
        f"Probing {positions:,} positions, {stride} apart: {positions * 2 ** shape[2]:,} queries."
    )
    access = Access(setup.model, setup.first, [Corners()], options)
    with display, access.evaluating(), access.autograd_mode(Corners()):
        return PixelMap(**vars(measure(setup, access, stride, display.advance)))
