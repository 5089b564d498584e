"""The plots of a run, for its report and for notebooks."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from pixelaudit.core.errors import InputError
from pixelaudit.core.files import slug
from pixelaudit.core.outcome import StopReason
from pixelaudit.core.text import counted
from pixelaudit.core.threat import NORM_NAMES, Norm, ThreatModel
from pixelaudit.core.upload import Upload
from pixelaudit.metrics.rates import Rate
from pixelaudit.metrics.summary import AttackSummary, Summary
from pixelaudit.report.figures import COLOURS, draw_pairs, new_figure, short, styled
from pixelaudit.store import RunReader, queries

_AXES = {"pixels": "pixels changed", "linf": "L-inf, in grey levels", "l2": "L2"}
_SEARCHES_ON = re.compile("target=all|stop=never|stop=confidence")
_ALL_SPENT = "All that each image cost: these attacks search on after their first success."
_BORROWED = StopReason.SMALLER_BUDGET, StopReason.LARGER_BUDGET
_MOST_CLASSES, _MOST_LINES, _MOST_MARKERS, _MOST_CELLS = 10, 6, 12, 32
_MOST_EXAMPLES, _MOST_VALUES = 2000, 30_000_000


class Plot(NamedTuple):
    title: str
    caption: str
    figure: Figure


@styled()
def plots_of(run: RunReader, summary: Summary) -> dict[str, Plot]:
    """Those that the run has something to show in."""
    kinds = dict.fromkeys(threat.within(None) for threat in summary.accuracy)
    makers: dict[str, Callable[[], Plot | None]] = {
        **{_plot_name(kind): partial(_accuracy, summary, kind.norm, kind.upload) for kind in kinds},
        "queries": partial(_queries, run, summary),
    }
    if (threat := next(iter(summary.headline), None)) and not run.info.is_multi_label:
        makers["class-pairs"] = partial(_class_pairs, run, threat)
        makers["weakest-classes"] = partial(_weakest, run, threat)
    makers["winning-pixels"] = partial(_winning_pixels, run)
    return {name: plot for name, make in makers.items() if (plot := make())}


def _plot_name(kind: ThreatModel) -> str:
    return slug(f"accuracy {kind.norm} {kind.upload or ''}").lower()


def _accuracy(summary: Summary, norm: Norm, upload: Upload | None) -> Plot | None:
    curve = {limit: rate for limit, rate in summary.curve(norm, upload).items() if rate.total}
    if not curve:
        return None
    limits = np.array([0, *curve]) * (255 if norm == "linf" else 1)
    rates = [summary.controls[upload] if upload else summary.clean_accuracy, *curve.values()]
    figure, axes = new_figure()
    axes.fill_between(limits, *np.transpose([rate.interval for rate in rates]), alpha=0.2, lw=0)
    marker = "o" if len(rates) <= _MOST_MARKERS else ""
    axes.plot(limits, [rate.value for rate in rates], marker=marker, clip_on=False)
    caption = "The band is the 95% interval."
    if norm == "pixels" and upload is None and summary.certified:
        floors = [(threat.radius, rate.value or 0) for threat, rate in summary.certified.items()]
        axes.plot(*np.transpose(floors), marker="^", linestyle="", clip_on=False)
        caption += " A triangle is certified accuracy, which no attack can go below."
    axes.set(xlabel=_AXES[norm], ylim=(0, 1), xlim=(0, limits[-1]))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=norm != "l2"))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    title = f"Accuracy against {NORM_NAMES.get(norm, norm)}"
    title += f" in a {upload} file" if upload else ""
    return Plot(title, caption, figure)


def _queries(run: RunReader, summary: Summary) -> Plot | None:
    def shows_first_success(own: AttackSummary) -> bool:
        """Not so if it searches on after one, or takes over another budget's examples."""
        attack = own.attack
        searches_on = attack.threat_model.limit is None or _SEARCHES_ON.search(attack.text)
        return not searches_on and own.reasons.keys().isdisjoint(_BORROWED)

    fooling = [attack for attack in summary.attacks if attack.success.count]
    plain = list(filter(shows_first_success, fooling))
    if not (shown := (plain or fooling)[:_MOST_LINES]):
        return None
    figure, axes = new_figure(height=3.6)
    costs = [queries.costs_of_success(run, attack.attack) for attack in shown]
    for attack, cost in zip(shown, costs, strict=True):
        steps = np.geomspace(1, max(attack.attack.queries, cost[-1], 1), 150)
        success = np.searchsorted(cost, steps * (1 + 1e-9)) / attack.success.total
        axes.step(steps, success, where="post", label=short(attack.attack.text, 26), clip_on=False)
    axes.set(xscale="log", xlabel="queries, or gradient passes, for one image", ylim=(0, 1))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    figure.legend(loc="outside lower center", ncols=2, fontsize=8.5)
    caption = "A line that still rises would fool more." if plain else _ALL_SPENT
    return Plot("Success against queries", caption, figure)


def _class_pairs(run: RunReader, threat: ThreatModel) -> Plot | None:
    if not (pairs := queries.class_pairs(run, threat)):
        return None
    rows = columns = list(range(run.info.classes))
    caption = f"Images fooled within {threat}."
    if run.info.classes > _MOST_CLASSES:
        rows, columns = _most_involved(pairs)
        caption = f"Images fooled within {threat}, for the commonest pairs."
    figure, axes = new_figure(height=3.6)
    counts = np.array([[pairs[row, column] for column in columns] for row in rows])
    draw_pairs(axes, counts, *(list(map(run.info.class_name, side)) for side in (rows, columns)))
    return Plot("Which class becomes which", caption, figure)


def _most_involved(pairs: Counter[tuple[int, int]]) -> tuple[list[int], list[int]]:
    rows: set[int] = set()
    columns: set[int] = set()
    for (row, column), _ in pairs.most_common():
        if max(len(rows | {row}), len(columns | {column})) <= _MOST_CLASSES:
            rows.add(row)
            columns.add(column)
    return sorted(rows), sorted(columns)


def _weakest(run: RunReader, threat: ThreatModel) -> Plot | None:
    rates = {label: Rate(*counts) for label, *counts in queries.fooled_by_class(run, threat)}
    if not any(rate.count for rate in rates.values()):
        return None
    # By the interval's lower end, so that one image of one does not lead.
    labels = sorted(rates, key=lambda label: -rates[label].interval[0])[:_MOST_CLASSES]
    shown = [rates[label] for label in labels]
    values = np.array([rate.value for rate in shown], float)
    reach = np.abs(np.transpose([rate.interval for rate in shown]) - values)
    figure, axes = new_figure(height=3.6)
    axes.errorbar(values, range(len(shown)), xerr=reach, fmt="o", color=COLOURS[0], clip_on=False)
    names = [
        f"{short(run.info.class_name(label))}  {rate.count}/{rate.total}"
        for label, rate in zip(labels, shown, strict=True)
    ]
    axes.set_yticks(range(len(shown)), names, fontsize=9)
    axes.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5), xlabel="fooled, of the right images")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x")
    return Plot("The weakest classes", f"Within {threat}, with 95% intervals.", figure)


def _winning_pixels(run: RunReader) -> Plot | None:
    """Each image adds one in all. A large run is sampled at equal steps."""
    height, width, channels = run.info.size
    examples, places, images = queries.sparsest_examples(run), np.zeros((height, width)), 0
    most = min(_MOST_EXAMPLES, _MOST_VALUES // (height * width * channels) + 1)
    for clean, changed, pixels in examples[:: len(examples) // most + 1]:
        with suppress(InputError):  # a picture was deleted
            places += (run.picture(clean) != run.picture(changed)).any(axis=2) / pixels
            images += 1
    if not images:
        return None
    cell = -(-max(height, width) // _MOST_CELLS)
    for axis in (0, 1):
        places = np.add.reduceat(places, range(0, places.shape[axis], cell), axis)
    figure, axes = new_figure(height=3.6)
    extent = 0, places.shape[1] * cell, places.shape[0] * cell, 0
    shown = axes.imshow(places, cmap="cividis", vmin=0, extent=extent, interpolation="none")
    axes.set(xlabel="column", ylabel="row", xlim=(0, width), ylim=(height, 0))
    figure.colorbar(shown, label="images")
    caption = f"From the example with the fewest pixels of each of {counted(images, 'image')}."
    return Plot("Where the winning pixels lie", caption, figure)
