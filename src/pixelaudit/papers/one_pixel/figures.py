"""The paper's heat maps, reach histograms and fitness curves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pixelaudit.papers.one_pixel.experiments import CIFAR, KAGGLE, Experiments, Trial
from pixelaudit.papers.one_pixel.tables import class_pairs, settings
from pixelaudit.report.figures import COLOURS, draw_pairs, new_figure, styled


@styled()
def of(lab: Experiments) -> dict[str, Figure]:
    figures = {}
    for data in (name for name in (CIFAR, KAGGLE) if name in lab.data):
        trials = [trial for trial in settings(lab, True, pixels=1) if trial.data == data]
        methods = ["pixel", "de"] if lab.is_for_all_targets(trials[0]) else ["pixel"]
        drawings = [
            *(("True class by target, with one pixel", _heat_map, name, 3.9) for name in methods),
            ("Classes that an image can reach", _reach, "pixel", 2.6),
            ("Fitness by generation, untargeted", _fitness, "de", 2.6),
        ]
        for title, draw, method, height in drawings:
            figure, [row] = new_figure(12, height, ncols=3, squeeze=False)
            for axes, trial in zip(row, trials, strict=False):
                draw(axes, lab, trial._replace(method=method))
                axes.set_title(lab.titles[trial.network])
            for axes in row[len(trials) :]:
                axes.set_axis_off()
            figures[f"{title}: {method}, {data}"] = figure
    return figures


def _heat_map(axes: Axes, lab: Experiments, trial: Trial) -> None:
    info = lab.results[trial].info
    counts = np.zeros((info.classes, info.classes), int)
    for pair, count in class_pairs(lab, trial).items():
        counts[pair] = count
    names = list(map(info.class_name, range(info.classes)))
    draw_pairs(axes, counts, names, names)


def _reach(axes: Axes, lab: Experiments, trial: Trial) -> None:
    for pixels, marker in zip((1, 3, 5), "os^", strict=True):
        if counts := [len(o.reached) for o in lab.attacked(trial._replace(pixels=pixels))]:
            shares = 100 * np.bincount(counts, minlength=10) / len(counts)
            axes.plot(shares, marker=marker, markersize=4, label=f"{pixels} px")
            axes.legend()
    axes.set(xlabel="wrong classes reached", ylabel="% of images", xticks=range(10))


def _fitness(axes: Axes, lab: Experiments, trial: Trial) -> None:
    """A search that has stopped keeps its last value in the mean."""
    histories = [o.history for o in lab.attacked(trial._replace(is_targeted=False)) if o.history]
    for history in histories:
        axes.plot(history, "-", color=COLOURS[0], alpha=0.4, linewidth=1)
    if histories:
        length = max(map(len, histories))
        padded = [np.pad(history, (0, length - len(history)), "edge") for history in histories]
        axes.plot(np.mean(padded, axis=0), "--", color=COLOURS[1], linewidth=2, label="mean")
        axes.legend()
    axes.set(xlabel="generation", ylabel="true class's probability", ylim=(0, 1.02))
