"""The paper's detectors at its own thresholds."""

from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from pixelaudit.defences.detectors import Detector, MidpointShift, RangeGap, ZeroCount
from pixelaudit.papers.forensics.cases import Case
from pixelaudit.papers.forensics.experiments import Experiments
from pixelaudit.papers.forensics.rows import INCEPTION, RESNET, TF_UNIT, VGG, Row
from pixelaudit.report.tables import DASH

_SEARCHES: Final = "CW-Linf", "CW-L2"


class Detection(NamedTuple):
    """One of the paper's detectors at its own threshold, and the attacks that it is meant for."""

    name: str
    rows: list[Row]
    flags: Callable[[Case, str], bool]  # of a case and the network that it is for
    paper: tuple[str, str]  # the shares flagged of clean images, and of examples


def _above(score: str, detector: Detector) -> Callable[[Case, str], bool]:
    return lambda case, _: getattr(case, score) > detector.threshold


def _disagrees(case: Case, own: str) -> bool:
    return case.answers[own] != case.answers[RESNET if own == INCEPTION else INCEPTION]


def detections() -> Iterator[Detection]:
    for eps, clean in ((8, "2.1%"), (16, "0.3%")):
        rows = [Row(name, "PGD", eps == 16, eps) for name in (VGG, RESNET)]
        flags = _above("range_gap", RangeGap.from_paper(eps / 255))
        yield Detection(f"range gap, eps={eps}", rows, flags, (clean, "100%"))
    for eps, figures in ((8, ("12%", "90%")), (16, ("9%", "95%"))):
        rows = [Row(INCEPTION, "PGD", eps == 16, eps / TF_UNIT)]
        flags = _above("midpoint_shift", MidpointShift.from_paper(eps / 255))
        yield Detection(f"midpoint shift, eps={eps}/127.5", rows, flags, figures)
    linf, l2 = ([Row(n, kind, False) for n in (INCEPTION, VGG, RESNET)] for kind in _SEARCHES)
    flags = _above("zero_share", ZeroCount.from_paper())
    yield Detection("zero count", linf, flags, ("0%", "100%"))
    yield Detection("a second network disagrees", l2, _disagrees, (DASH, DASH))


def flagged(lab: Experiments, detection: Detection, setup: str) -> list[bool]:
    rows = detection.rows
    return [detection.flags(c, row.network) for row in rows for c in lab.examples(row, setup)]
