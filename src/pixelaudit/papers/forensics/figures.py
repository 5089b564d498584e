"""The paper's five figures, in both set-ups."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.spaces import SPACES
from pixelaudit.papers.forensics.experiments import FAULTY, SETUPS, SOUND, Experiments
from pixelaudit.papers.forensics.rows import INCEPTION, RESNET, TF_UNIT, Row
from pixelaudit.report.figures import new_figure, short, styled

_PGD = Row(RESNET, "PGD", False, 8)


@styled()
def of(lab: Experiments) -> dict[str, Figure]:
    linf = [(Row(role, "CW-Linf", False), setup) for role in lab.networks for setup in SETUPS]
    pgd = [(Row(INCEPTION, "PGD", False, eps), FAULTY) for eps in (8 / TF_UNIT, 1, 8)]
    sound = [(Row(INCEPTION, "PGD", False, eps), SOUND) for eps in (8, 1)]
    return {
        "Figure 1: a CW-L2 example, and what each network makes of it": _one_example(lab),
        "Figure 2: where PGD moves each value of one image": _moves(lab),
        "Figure 3: each image's channel minimum and maximum": _extremes(lab),
        "Figure 4: CW-Linf examples": _strip(lab, linf),
        "Figure 5: PGD examples": _strip(lab, [*pgd, *sound]),
    }


def _show(axes: Axes, image: Pixels | None, title: str) -> None:
    if image is not None:
        axes.imshow(image)
    axes.set_title(title, size=9)
    axes.set_axis_off()


def _one_example(lab: Experiments) -> Figure:
    figure, pair = new_figure(12, 3.4, ncols=2)
    row, network = Row(INCEPTION, "CW-L2", False), lab.networks[INCEPTION]
    index, image = lab.picture(row, SOUND) or (None, None)
    if index is None or (case := lab.cases[row, SOUND].get(index)) is None:
        return figure
    sides = (network.image(index), lab.clean[INCEPTION][index]), (image, case)
    names = network.classes.names
    for axes, (picture, seen) in zip(pair, sides, strict=True):
        said = {r: short(names[c], 30) if names else str(c) for r, c in seen.answers.items()}
        _show(
            axes, picture, "\n".join(f"{lab.networks[r].title}: {name}" for r, name in said.items())
        )
    return figure


def _moves(lab: Experiments) -> Figure:
    figure, axes = new_figure(12, 2.8)
    for setup in SETUPS:
        if found := lab.picture(_PGD, setup):
            clean, changed = lab.networks[RESNET].image(found[0])[..., 2], found[1][..., 2]
            levels = np.unique(clean)
            moves = [changed[clean == level].mean() - level for level in levels]
            axes.plot(levels - SPACES["caffe"].zero[2], moves, label=setup)
            axes.legend()
    axes.set(xlabel="clean blue value, in Caffe's units", ylabel="mean move")
    return figure


def _extremes(lab: Experiments) -> Figure:
    figure, row = new_figure(12, 2.8, ncols=3)
    sets = {"clean": SPACES["caffe"].from_levels(lab.clean_extremes[RESNET])}
    for setup in SETUPS:
        extremes = [case.extremes for case in lab.changed(_PGD, setup)]
        sets[f"{setup} PGD"] = np.array(extremes).reshape(-1, 2, 3)
    for channel, axes in enumerate(row):
        for (name, values), dashes in zip(sets.items(), ("-", "--", ":"), strict=True):
            counts, edges = np.histogram(values[..., channel], np.arange(-128, 157, 4))
            axes.stairs(100 * counts / max(len(values), 1), edges, label=name, ls=dashes, lw=1.5)
        axes.set(
            xlabel=f"{('red', 'green', 'blue')[channel]}, in Caffe's units", ylabel="% of images"
        )
    row[1].legend(loc="upper center")
    return figure


def _strip(lab: Experiments, cells: Sequence[tuple[Row, str]]) -> Figure:
    figure, row = new_figure(12, 2.6, ncols=len(cells))
    for axes, (attack, setup) in zip(row, cells, strict=True):
        _, image = lab.picture(attack, setup) or (None, None)
        _show(axes, image, f"{lab.networks[attack.network].title}\n{attack}, {setup}")
    return figure
