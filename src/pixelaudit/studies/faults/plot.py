"""Draws where each fault changes the answer."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pixelaudit.core.arrays import Floats
from pixelaudit.report.figures import new_figure, styled

_IN_A_ROW = 3


@styled()
def draw(maps: Sequence[tuple[str, Floats, Sequence[int]]]) -> Figure:
    """Each has its fault, its rates, and the size of the image that they cover."""
    rows = math.ceil(len(maps) / _IN_A_ROW)
    figure, grid = new_figure(3.2 * _IN_A_ROW, 2.7 * rows, nrows=rows, ncols=_IN_A_ROW)
    for axes in grid.flat[len(maps) :]:
        axes.set_axis_off()
    for axes, (fault, rates, (height, width, _)) in zip(grid.flat, maps, strict=False):
        top = 100 * np.nanmax(rates, initial=0)
        shown = axes.imshow(
            100 * rates, cmap="inferno", vmin=0, vmax=top or 1, interpolation="none",
            extent=(-0.5, width - 0.5, height - 0.5, -0.5),
        )  # fmt: skip
        axes.set(title=fault, xlabel="column", ylabel="row")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True))
        figure.colorbar(shown, ax=axes, format="%g%%", shrink=0.85)
    return figure
