"""The look that all plots share, and their way into a page."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from numpy.typing import NDArray

# After Okabe and Ito's, which people without colour vision tell apart. Lines differ in dashes too.
COLOURS = ("#2a86c7", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
DASHES = ("-", "--", "-.", ":")
# In a page it becomes the colour of the text, so that a plot follows dark mode.
_INK = "#222223"
_STYLE: Any = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "grid.color"], _INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], _INK),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    "axes.prop_cycle": cycler(color=COLOURS * 2, linestyle=DASHES * 3),
    "axes.titlesize": 10,
    "font.size": 10,
    "grid.alpha": 0.15,
    "legend.fontsize": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "pixelaudit",
    "text.parse_math": False,  # a class may be called $x$
}
_LONGEST_LABEL = 18


@contextmanager
def styled() -> Iterator[None]:
    """A context, or a decorator, for a function that draws."""
    with matplotlib.rc_context(_STYLE):
        yield


class Shown(Figure):
    """A notebook shows it without pyplot."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png", bbox_inches="tight")
        return png.getvalue()


def new_figure(width: float = 4.6, height: float = 3.1, **grid: Any) -> tuple[Figure, Any]:
    figure = Shown(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(**grid)


def short(label: str, most: int = _LONGEST_LABEL) -> str:
    plain = "".join(letter if letter.isprintable() else " " for letter in label)
    return plain if len(plain) <= most else f"{plain[: most - 1]}…"


def draw_pairs(
    axes: Axes, counts: NDArray[Any], rows: Sequence[str], columns: Sequence[str]
) -> None:
    """How many images went from each true class to each other class."""
    height, width = counts.shape
    axes.pcolormesh(np.ma.masked_equal(counts, 0), cmap="Blues", vmin=-0.25 * counts.max())
    axes.hlines(range(height), 0, width, color=_INK, alpha=0.1, linewidth=0.8, linestyle="-")
    axes.vlines(range(width + 1), 0, height, color=_INK, alpha=0.1, linewidth=0.8, linestyle="-")
    axes.set_xticks(np.arange(width) + 0.5, list(map(short, columns)), rotation=50, ha="right")
    axes.set_yticks(np.arange(height) + 0.5, list(map(short, rows)))
    axes.set(xlabel="taken for", ylabel="true class", ylim=(height, 0))
    axes.tick_params(length=0, labelsize=9)
    for row, column in np.argwhere(counts):
        count = counts[row, column]
        colour = "white" if count > 0.55 * counts.max() else "black"
        axes.text(
            column + 0.5, row + 0.5, str(count), color=colour, ha="center", va="center", size=8,
            in_layout=False,
        )  # fmt: skip


def as_svg(figure: Figure) -> Markup:
    text = io.StringIO()
    with styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        unnamed = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=unnamed)
    svg = text.getvalue().replace(f": {_INK}", ": currentColor")
    # Ids that nothing refers to would repeat from plot to plot.
    svg = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])
    return Markup(re.sub(r"<style.*?</style>", "", svg, flags=re.DOTALL))
