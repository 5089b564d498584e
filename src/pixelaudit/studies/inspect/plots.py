"""Draws what a perturbation did to the pixels."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pixelaudit.core.arrays import amplified, to_bytes
from pixelaudit.data.pairs import Levels
from pixelaudit.report.figures import COLOURS, Shown
from pixelaudit.studies.inspect.statistics import SIDES, PixelStatistics

_BLUE, _ORANGE, _GREY = COLOURS[0], COLOURS[1], "#bbbbbb"

_STYLES: tuple[dict[str, Any], ...] = {"color": _GREY, "fill": True}, {"color": _BLUE}


@matplotlib.rc_context({"image.interpolation": "nearest", "font.size": 9})
def draw(statistics: PixelStatistics, name: str, clean: Levels, perturbed: Levels) -> Figure:
    figure = Shown(figsize=(12, 11), layout="constrained")
    pictures, histograms, extremes, changes = figure.subplots(4, 3, height_ratios=(1.3, 1, 1, 1))
    titles = f"Clean: {name[-40:]}", "Perturbed (the largest in L2)", "Perturbation, amplified"
    images = clean, perturbed, amplified(clean, perturbed)
    for axes, image, title in zip(pictures, images, titles, strict=True):
        axes.imshow(np.broadcast_to(to_bytes(image), (*image.shape[:2], 3)))
        axes.set_title(title, parse_math=False)
        axes.set_axis_off()

    space, count = statistics.space, len(statistics.channels)
    edges = space.from_levels(np.repeat(np.arange(257)[:, None] - 0.5, count, axis=1))
    ends = space.from_levels(statistics.extreme_levels())
    for channel, title in enumerate(statistics.channels):
        for side, style in enumerate(_STYLES):
            options = {"label": SIDES[side], **style}
            histograms[channel].stairs(
                statistics.histograms[side, channel], edges[:, channel], **options
            )
            span = min(edges[0, channel], ends.min()), max(edges[-1, channel], ends.max())
            extremes[channel].stairs(*np.histogram(ends[:, side, :, channel], 64, span), **options)
        histograms[channel].set(title=f"All values: {title}", yscale="log")
        extremes[channel].set(
            title=f"Each image's min and max: {title}", xlabel=f"{space.name} space"
        )
    for axes in (*histograms[count:], *extremes[count:]):
        axes.set_axis_off()
    histograms[0].legend(loc="lower center", framealpha=1)

    _directions(changes[0], statistics)
    for axes, title, sizes in (
        (changes[1], "L-inf", statistics.linf),
        (changes[2], "L2", statistics.l2),
    ):
        axes.hist(sizes, 40, range=(0, 1.05 * max(sizes) or 1), color=_BLUE)
        axes.set(
            title=f"{title} of each perturbation", xlabel=f"{space.name} space", ylabel="images"
        )
    return figure


def _directions(axes: Axes, statistics: PixelStatistics) -> None:
    counts = statistics.directions.sum(axis=0)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.stackplot(
        range(256),
        shares.T,
        labels=("down", "same", "up"),
        colors=(_BLUE, _GREY, _ORANGE),
        step="mid",
    )
    axes.set(title="Direction of change", xlabel="clean grey level", xlim=(0, 255), ylim=(0, 1))
    axes.legend(loc="lower center", ncols=3)
