"""Each of the paper's claims as a share that should be above a half, in both set-ups."""

from collections.abc import Callable, Iterable
from functools import partial

from pixelaudit.core.spaces import SPACES
from pixelaudit.metrics.rates import Rate
from pixelaudit.papers.estimates import share
from pixelaudit.papers.forensics.cases import Case
from pixelaudit.papers.forensics.detections import detections, flagged
from pixelaudit.papers.forensics.experiments import SETUPS, SOUND, Experiments
from pixelaudit.papers.forensics.rows import INCEPTION, RESNET, VGG, Row
from pixelaudit.report.tables import Grid

_ALL, _CAFFE = (INCEPTION, VGG, RESNET), (VGG, RESNET)
_CAP = SPACES["caffe"].largest_linf_if_clipped(3) + 1e-6
_FAILURE = "Targeted CW-L2 fails"
_NEARLY_ALL = 0.95
Evidence = Callable[[str], Iterable[bool]]


def of(lab: Experiments) -> Grid:
    def examples(rows: list[Row], test: Callable[[Case, str], bool]) -> Evidence:
        return lambda setup: [test(c, r.network) for r in rows for c in lab.examples(r, setup)]

    def failures(rows: list[Row]) -> Evidence:
        return lambda setup: [
            not (case and case.fools(row.network) and case.is_confident)
            for row in rows
            for case in lab.cases[row, setup].values()
        ]

    def stays_home(case: Case, own: str) -> bool:
        return not any(case.fools(name) for name in _ALL if name != own)

    pgd, cw_l2 = [Row(n, "PGD", False, 8) for n in _CAFFE], [Row(n, "CW-L2", False) for n in _ALL]
    ruinous = [Row(INCEPTION, "PGD", False, 8), *(Row(n, "CW-Linf", False) for n in _CAFFE)]
    claims: list[tuple[str, str, Evidence]] = [
        ("CW-L2 rarely transfers", "fools neither other network", examples(cw_l2, stays_home)),
        ("PGD rarely transfers", "fools neither other network", examples(pgd, stays_home)),
        (
            "CW-Linf, and PGD at eps=8 on InceptionV3, ruin the image", "blank or noise",
            examples(ruinous, lambda case, _: not case.is_natural),
        ),
        (
            "Preprocessing caps L-inf at 151.061", "FGSM at eps=160 stays within it",
            examples([Row(n, "FGSM", False, 160) for n in _CAFFE], lambda c, _: c.linf <= _CAP),
        ),
        (
            "PGD moves values towards 0..1", "95% of the moves go that way",
            examples(pgd, lambda case, _: case.fading >= _NEARLY_ALL),
        ),
        (
            _FAILURE, "misses its target",
            failures([row._replace(is_targeted=True) for row in cw_l2]),
        ),
        *(
            (f"Detected by: {detection.name}", "flagged", partial(flagged, lab, detection))
            for detection in detections()
        ),
    ]  # fmt: skip
    rows = [
        [claim, measure, *(share(evidence(setup)) for setup in SETUPS), _verdict(evidence(SOUND))]
        for claim, measure, evidence in claims
    ]
    for row in rows:
        # A short search that fails says nothing about the paper's long one.
        if row[0] == _FAILURE and row[-1] == "holds" and lab.effort.size != "full":
            row[-1] = "undecided"
    note = f"A claim holds if the interval lies above a half, and fails if below. {lab.pooled}"
    return Grid(
        "The claims", ["Claim", "Measured as", "Faulty", "Sound", "For a sound attack"], rows, note
    )


def _verdict(flags: Iterable[bool]) -> str:
    low, high = Rate.of(flags).interval
    return "holds" if low > 0.5 else "fails" if high < 0.5 else "undecided"
