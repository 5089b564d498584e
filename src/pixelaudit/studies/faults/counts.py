"""What is counted for each image and each place, and how a run keeps it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pixelaudit.core.arrays import Ints
from pixelaudit.store import RunReader

EXTRA = "faults"
NO_FAULT = "none"  # the control for a random model


class Count(NamedTuple):
    """Of one fault on one image."""

    changed: int
    trials: int
    is_exact: bool  # each placement was tried
    nan: int = 0  # of those that changed


@dataclass(frozen=True)
class ImageCounts:
    """An image that was wrong without a fault has neither counts nor an error."""

    name: str
    label: int | list[int] | None  # as given
    digest: str | None
    classes: list[int] | None = None  # its labels, or else the model's answer
    counts: dict[str, Count] = field(default_factory=dict)  # by fault
    error: str = ""


@dataclass(frozen=True)
class Job:
    """All that the counts depend on, besides the run's model and the images themselves."""

    faults: list[str]
    images: int
    trials: int | str | None
    seed: int
    evaluator: str
    only: list[int]  # the classes, if not all


@dataclass(frozen=True)
class Measurement:
    job: Job
    data: str
    original_size: list[int]  # of the first image
    notes: list[str]
    images: list[ImageCounts] = field(default_factory=list)  # so far, in input order
    # By fault, (2, rows, columns): in each cell, the trials that changed the answer, and all.
    maps: dict[str, Ints] = field(default_factory=dict)

    @property
    def is_partial(self) -> bool:
        return len(self.images) < self.job.images

    def supersedes(self, earlier: "Measurement") -> bool:
        """Whether it has all of the other's faults, on the same images."""
        mine, theirs = ([(i.name, i.label, i.digest) for i in m.images] for m in (self, earlier))
        has_faults = {*earlier.job.faults} <= {*self.job.faults}
        own = mine[: len(theirs)] if earlier.is_partial else mine
        return has_faults and own == theirs and not self.is_partial

    def as_dict(self) -> dict[str, Any]:
        images, maps = list(map(vars, self.images)), {f: m.tolist() for f, m in self.maps.items()}
        return vars(self) | {"job": asdict(self.job), "images": images, "maps": maps}


def stored_measurements(run: RunReader) -> list[Measurement]:
    """The latest is last."""
    return run.extra(EXTRA, lambda stored: list(map(_revive, stored))) or []


def keep(run: RunReader, found: Measurement, earlier: Sequence[Measurement]) -> list[str]:
    """Other faults, and other images, stay. Returns a note if the run cannot be written to."""
    kept = [*(other for other in earlier if not found.supersedes(other)), found]
    return run.save_extra(EXTRA, [measurement.as_dict() for measurement in kept])


def _revive(stored: dict[str, Any]) -> Measurement:
    images = [
        ImageCounts(**row | {"counts": {f: Count(*count) for f, count in row["counts"].items()}})
        for row in stored["images"]
    ]
    maps = {fault: np.array(cells, int) for fault, cells in stored["maps"].items()}
    job, data, notes = Job(**stored["job"]), stored["data"], stored["notes"]
    return Measurement(job, data, stored["original_size"], notes, images, maps)
