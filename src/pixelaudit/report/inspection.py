"""Findings and pixel statistics as text."""

from collections.abc import Sequence

from pixelaudit.analysis.diagnosis import Finding
from pixelaudit.analysis.pixels import SIDES, PixelStatistics
from pixelaudit.report.tables import Grid, as_text, number
from pixelaudit.report.wording import counted

_SIZES = {"l0": "Pixels changed", "l2": "L2", "linf": "L-inf", "psnr": "PSNR, dB", "ssim": "SSIM"}
_EXTREMES = {
    "Min": "min",
    "Mean min": "mean_min",
    "Gap to black": "mean_gap_to_black",
    "Max": "max",
    "Mean max": "mean_max",
    "Gap to white": "mean_gap_to_white",
}


def inspection_text(
    findings: Sequence[Finding], statistics: PixelStatistics, width: int = 100
) -> str:
    facts = statistics.as_dict()
    sizes = [
        [title, *(number(v, ",.6g") for v in facts[key].values())] for key, title in _SIZES.items()
    ]
    sizes += [
        [f"Zeros, {side}", *(number(v, ",.6g") for v in facts[side]["zeros"].values())]
        for side in SIDES
    ]
    extremes = [
        [channel, side, *(f"{facts[side][key][index]:.4g}" for key in _EXTREMES.values())]
        for index, channel in enumerate(facts["channels"])
        for side in SIDES
    ]
    total = sum(facts["direction"].values())
    moves = ", ".join(f"{count / total:.1%} {way}" for way, count in facts["direction"].items())
    parts: list[Grid | str] = [
        f"{counted(facts['images'], 'pair')}, in the {facts['space']} space.",
        Grid("", ["For each image", "Min", "Median", "Mean", "Max"], sizes),
        Grid("", ["Channel", "Images", *_EXTREMES], extremes),
        f"Values: {moves}.",
        *(
            "{}: {:.2%} of the values before, and {:.2%} after.".format(
                colour.capitalize(), *(facts[side][f"{colour}_values"] / total for side in SIDES)
            )
            for colour in ("black", "white")
        ),
        f"This space allows an L-inf of {facts['largest_linf']:.6g}; an attack that clips to 0..1 "
        f"in it reaches {facts['largest_linf_if_clipped_to_0_1']:.6g}.",
        "",
    ]
    for finding in findings:
        parts += [
            f"{finding.code}: {finding.message} See {', '.join(finding.examples[:3])}.",
            f"  Fix: {finding.fix}",
        ]
    return as_text([*parts, *["No findings: the examples look sound."] * (not findings)], width)
