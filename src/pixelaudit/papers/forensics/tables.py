"""The paper's six tables and its detectors, with ours beside them in both set-ups."""

from collections.abc import Iterator

import numpy as np

from pixelaudit.core.spaces import SPACES
from pixelaudit.papers.estimates import mean, share
from pixelaudit.papers.forensics import rows as paper
from pixelaudit.papers.forensics.detections import detections, flagged
from pixelaudit.papers.forensics.experiments import SETUPS, SOUND, Experiments
from pixelaudit.papers.forensics.rows import INCEPTION, RESNET, Row
from pixelaudit.report.tables import DASH, Grid

_COLOURS = "red", "green", "blue"


def of(lab: Experiments) -> Iterator[Grid]:
    yield from (_transfer(lab, False), _limits(lab), _extremes(lab), _zeros(lab))
    yield from (_transfer(lab, True), _clean_extremes(lab), _detectors(lab))


def _transfer(lab: Experiments, is_targeted: bool) -> Grid:
    rows = []
    for role, network in lab.networks.items():
        others = [other for other in lab.networks if other != role]
        for row in paper.transfer_rows(role, is_targeted):
            head = [network.title, str(row)]
            if figures := paper.TRANSFER.get(row):
                rates = (
                    f"{rate}%" if name in others else DASH
                    for name, rate in zip(lab.networks, figures[1:], strict=True)
                )
                rows.append([*head, "paper", DASH, f"{figures[0]:.2f}", *rates, DASH])
            for setup in ("both",) if row.method == "CW-L2" else SETUPS:
                key = row, SOUND if setup == "both" else setup
                examples = lab.examples(*key)
                fooled = share(
                    c and c.fools(role) and c.is_confident for c in lab.cases[key].values()
                )
                rates = (
                    share(c.fools(name) for c in examples) if name in others else DASH
                    for name in lab.networks
                )
                size, ruined = (
                    mean((c.linf for c in examples), ".2f"),
                    sum(not c.is_natural for c in examples),
                )
                rows.append([*head, setup, fooled, size, *rates, str(ruined)])
        if not is_targeted:
            right = [case for case in lab.clean[role].values() if not case.fools(role)]
            rates = (
                share(c.fools(name) for c in right) if name in others else DASH
                for name in lab.networks
            )
            rows.append([network.title, "none", "control", DASH, DASH, *rates, DASH])
    targets = [f"Wrong on {network.title}" for network in lab.networks.values()]
    headings = ["Attacked", "Attack", "Set-up", "Fooled", "Mean L-inf", *targets, "Blank or noise"]
    title = "Table 5: targeted transfer" if is_targeted else "Table 1: untargeted transfer"
    note = (
        "As in the paper, a faulty example counts if its own network gets it wrong; a sound one "
        "must reach its random target."
        if is_targeted
        else "Transfer is over the examples that fooled the attacked network. The control is how "
        "often the others are wrong on the same images, unchanged. The paper's CW-L2 came from "
        "another library, and its small distances rule out the clip, so one run serves both. "
        "Only examples with the confidence asked for count."
    )
    return Grid(title, headings, rows, note)


def _limits(lab: Experiments) -> Grid:
    rows = []
    for row, figure in paper.LIMITS.items():
        sizes = ([case.linf for case in lab.changed(row, setup)] for setup in SETUPS)
        ours = (f"{max(own):.3f} (n={len(own)})" if own else DASH for own in sizes)
        rows.append([lab.networks[row.network].title, f"{row.eps:g}", f"{figure:.3f}", *ours])
    note = (
        "A maximum has no interval. 2.0 is the whole of InceptionV3's range; the sound attack "
        "takes 254 of its 255 levels, 1.992."
    )
    return Grid(
        "Table 2: FGSM's largest L-inf", ["Network", "eps", "Paper", "Faulty", "Sound"], rows, note
    )


def _extremes(lab: Experiments) -> Grid:
    def cells(extremes: list[list[list[float]]]) -> list[str]:
        values = np.array(extremes).reshape(-1, 2, 3).transpose(2, 1, 0).reshape(6, -1)
        return [mean(column, ".3f", least=-1, most=1) for column in values]

    rows, clean = [], SPACES["tf"].from_levels(lab.clean_extremes[INCEPTION]).tolist()
    for row, figures in paper.EXTREMES.items():
        name = "clean" if row is None else f"targeted {row}" if row.is_targeted else str(row)
        rows.append([name, "paper", *(f"{figure:.3f}" for figure in figures)])
        if row is None:
            rows.append([name, "ours", *cells(clean)])
        else:
            rows += [[name, s, *cells([c.extremes for c in lab.changed(row, s)])] for s in SETUPS]
    headings = [f"{colour} {end}" for colour in _COLOURS for end in ("min", "max")]
    title = f"Table 3: mean channel extremes, on {lab.networks[INCEPTION].title}"
    return Grid(title, ["Images", "Set-up", *headings], rows)


def _zeros(lab: Experiments) -> Grid:
    rows = []
    for role, network in lab.networks.items():
        row, (clean, changed) = Row(role, "CW-Linf", False), paper.ZEROS[role]
        own = mean((case.zeros for case in lab.clean[role].values()), ".1f")
        ours = (mean(case.zeros for case in lab.examples(row, setup)) for setup in SETUPS)
        rows.append([network.title, f"{clean:.1f}", own, f"{changed:,.0f}", *ours])
    headings = ["Network", "Clean: paper", "Clean: ours", "CW-Linf: paper", "Faulty", "Sound"]
    note = "No whole grey level is zero in these units, so an 8-bit image has none."
    return Grid("Table 4: values that are exactly zero, in an image", headings, rows, note)


def _clean_extremes(lab: Experiments) -> Grid:
    values, rows = SPACES["caffe"].from_levels(lab.clean_extremes[RESNET]), []
    for (colour, end), figures in paper.CLEAN_EXTREMES.items():
        own = values[:, int(end == "maximum"), _COLOURS.index(colour)]
        ours = (
            f"{own.min():.3f}",
            mean(own, ".1f", least=-255),
            f"{own.max():.3f}",
            f"{own.std():.3f}",
        )
        rows += [[f"{colour} {end}", "paper", *(f"{figure:.3f}" for figure in figures)]]
        rows += [[f"{colour} {end}", "ours", *ours]]
    headings = ["Extreme", "Source", "Least", "Mean", "Most", "Deviation"]
    note = "No attack is involved, so the set-ups agree."
    return Grid("Table 6: the extremes of clean images, in Caffe's units", headings, rows, note)


def _detectors(lab: Experiments) -> Grid:
    rows = []
    for detection in detections():
        role = detection.rows[-1].network
        clean = share(detection.flags(case, role) for case in lab.clean[role].values())
        ours = (share(flagged(lab, detection, setup)) for setup in SETUPS)
        rows.append([detection.name, detection.paper[0], clean, detection.paper[1], *ours])
    headings = ["Detector", "Clean: paper", "Clean: ours", "Examples: paper", "Faulty", "Sound"]
    note = (
        "Examples from several networks are pooled. They share images, so those intervals are "
        f"somewhat too narrow. {lab.pooled}"
    )
    return Grid("The detectors: the share that each flags", headings, rows, note)
