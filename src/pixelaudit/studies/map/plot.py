"""Draws where one pixel does most harm."""

from collections import Counter

import matplotlib
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from pixelaudit.report.figures import COLOURS, Shown
from pixelaudit.studies.map.measure import Sensitivity

_CLASS_COLOURS = (*COLOURS[:5], "#999999")  # grey for all other classes


@matplotlib.rc_context({"text.parse_math": False, "image.interpolation": "nearest"})
def draw(found: Sensitivity) -> Figure:
    figure = Shown(figsize=(13, 4.6))
    plain, heat, classes = figure.subplots(1, 3)
    grey = found.clean.mean(axis=2)
    plain.imshow(np.broadcast_to(found.clean, (*grey.shape, 3)))
    plain.set_title(f"{found.classes.name(found.label)}, ahead by {found.margin:.2f} logits")
    for axes in (heat, classes):
        axes.imshow(grey, cmap="gray", vmin=0, vmax=255)

    top = max(float(found.drop.max()), 1e-9)
    shown = heat.imshow(found.drop, cmap="inferno", vmin=0, vmax=top, alpha=0.8)
    scale = heat.inset_axes((0, -0.13, 1, 0.04))
    figure.colorbar(shown, cax=scale, orientation="horizontal", label="logits of lead lost")
    rows, columns = np.nonzero(found.fools)
    heat.scatter(columns, rows, s=16, marker="o", color="white", edgecolors="black", linewidths=0.6)
    heat.set_title(
        f"One pixel fools it at {len(rows)} of {found.probed.sum():,} positions"
        + (" (dots)" if len(rows) else "")
    )

    weights: Counter[int] = Counter()
    for rival, drop in zip(
        found.towards[found.probed].tolist(), found.drop[found.probed].tolist(), strict=True
    ):
        weights[rival] += max(drop, 0)
    named = [rival for rival, _ in weights.most_common(len(_CLASS_COLOURS) - 1)]
    codes = np.select(
        [found.towards == rival for rival in named],
        list(range(len(named))),
        len(_CLASS_COLOURS) - 1,
    )
    strength = 0.25 + 0.7 * np.clip(found.drop / top, 0, 1)
    classes.imshow(
        codes,
        cmap=ListedColormap(_CLASS_COLOURS),
        vmin=0,
        vmax=len(_CLASS_COLOURS) - 1,
        alpha=strength,
    )
    names = [*map(found.classes.name, named), *["others"] * (len(weights) > len(named))]
    patches = [Patch(color=colour) for colour in _CLASS_COLOURS[: len(names)]]
    classes.legend(
        patches, names, loc="upper center", bbox_to_anchor=(0.5, -0.07), ncols=3, frameon=False
    )
    classes.set_title("Towards which class")
    return figure
