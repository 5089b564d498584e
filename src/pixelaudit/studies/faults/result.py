"""How often each fault changes the answer, by class and by place, and its tables."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pixelaudit.core.arrays import Floats
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError
from pixelaudit.core.text import counted
from pixelaudit.report.tables import DASH, Grid, Printable
from pixelaudit.store import RunInfo
from pixelaudit.studies.faults.counts import ImageCounts, Measurement
from pixelaudit.studies.faults.gate import Ceiling
from pixelaudit.studies.faults.kinds import parse_faults
from pixelaudit.studies.faults.rates import FaultRate

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from pixelaudit.api.result import Result

ALL = "all"
_MOST_CLASSES = 20
_LEGEND = (
    "A rate is the chance that the fault, at a random place, changes an answer that was right. "
    "Its 95% interval is for other images like these, so only more images narrow it. These are "
    "accidents: an attacker, who chooses the place, may do far better."
)


@dataclass(frozen=True, repr=False)
class FaultRates(Printable):
    """A rate for each fault, over all images and for each class. Printing it gives the tables."""

    measurement: Measurement
    info: RunInfo
    run: "Result | None" = None  # which keeps it
    text_width = 120

    @property
    def faults(self) -> list[str]:
        return self.measurement.job.faults

    def to_frame(self) -> "pd.DataFrame":
        """A row for each fault and class, "all" first. A rate that is undefined is NaN."""
        import pandas as pd

        return pd.DataFrame(self._rows()).astype({"rate": float})

    def by_image(self) -> "pd.DataFrame":
        """A row for each fault and each image that is right without one."""
        import pandas as pd

        rows = [
            (
                fault,
                image.name,
                ", ".join(map(self._name, image.classes or ())),
                c.changed / c.trials,
                *c,
            )
            for fault in self.faults
            for image in self.measurement.images
            if (c := image.counts.get(fault))
        ]
        columns = "fault", "name", "class", "rate", "changed", "trials", "exact", "nan"
        return pd.DataFrame(rows, columns=columns)

    def map(self, fault: str) -> Floats:
        """The rate when the fault lies in each cell of the image; NaN where it never did."""
        name = str(parse_faults(fault)[0])
        if name not in (maps := self.measurement.maps):
            raise InputError(f"there is no map of {name}, only of {', '.join(maps)}")
        changed, trials = maps[name]
        rates: Floats = changed / np.where(trials > 0, trials, math.nan)
        return rates

    def figure(self) -> "Figure":
        """The maps of all the faults."""
        from pixelaudit.studies.faults.plot import draw

        sizes = {"input": self.info.size, "original": self.measurement.original_size}
        faults = parse_faults(list(self.measurement.maps))
        return draw([(str(fault), self.map(str(fault)), sizes[fault.on]) for fault in faults])

    def errors(self, limit: int | None = 10) -> list[tuple[str, str]]:
        """The names of the first images that ended in an error, each with the reason."""
        return [(i.name, i.error) for i in self.measurement.images if i.error][:limit]

    def shortfalls(self, *thresholds: str | float) -> list[str]:
        """A sentence for each rate that is above its threshold; none if all are met.

        `0.01` or `"1%"` is for every fault. `"dead:rows=1:5%"` is for one, and
        `"class=defect:1%"` or `"dead:rows=1,class=defect:5%"` for one class.
        """
        ceilings = [Ceiling.parse(text, self.faults) for text in thresholds]
        return [line for c in ceilings for line in c.shortfalls(self.measurement, self._classes)]

    def report(self, path: str | Path | None = None) -> Path:
        """Write the HTML report of its run, by default as `report.html` in that folder."""
        assert self.run is not None
        return self.run.report(path)

    def as_dict(self) -> dict[str, Any]:
        return {
            "model": self.info.model,
            "data": self.measurement.data,
            "input_size": self.info.size,
            **vars(self.measurement.job),
            "partial": self.measurement.is_partial,
            "rates": self._rows(),
            "notes": list(self._notes()),
        }

    def parts(self) -> list[Grid | str]:
        found = self.measurement
        images = counted(found.job.images, "image")
        images = f"{len(found.images):,} of {images} (partial)" if found.is_partial else images
        headings = "Fault", "Answer changes", "Images affected", "Placements on each image"
        rows = list(map(_cells, self._rates[None]))
        overall = Grid(f"Faults on {images} of {found.data}", headings, rows)
        return [overall, self._by_class(), *self._notes(), _LEGEND]

    @cached_property
    def _classes(self) -> Classes:
        return Classes(self.info.classes, tuple(self.info.class_names))

    @cached_property
    def _rates(self) -> dict[int | None, list[FaultRate]]:
        """For each fault, by class. None stands for all."""
        by_class: dict[int, list[ImageCounts]] = defaultdict(list)
        for image in self.measurement.images:
            for label in image.classes or ():
                by_class[label].append(image)
        groups = [(None, self.measurement.images), *sorted(by_class.items())]
        return {label: [FaultRate(f, images) for f in self.faults] for label, images in groups}

    def _name(self, label: int | None) -> str:
        name = ALL if label is None else self._classes.name(label)
        return f"{name} (class {label})" if name == ALL and label is not None else name

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"fault": fault, "class": self._name(label), **rates[place].as_dict()}
            for place, fault in enumerate(self.faults)
            for label, rates in self._rates.items()
        ]

    def _by_class(self) -> Grid:
        labels, title = [label for label in self._rates if label is not None], "By class"
        if len(labels) > _MOST_CLASSES:
            title = f"The {_MOST_CLASSES} classes with the highest rates, of {len(labels):,}"
            labels.sort(key=lambda label: -max(rate.value or 0 for rate in self._rates[label]))
        rows = [
            [self._name(label), f"{len(self._rates[label][0].counts):,}"]
            + [str(rate) for rate in self._rates[label]]
            for label in labels[:_MOST_CLASSES]
        ]
        return Grid(title, ["Class", "Images", *self.faults], rows)

    def _notes(self) -> Iterator[str]:
        found, overall = self.measurement, [rate.as_dict() for rate in self._rates[None]]
        yield from self._resolution()
        if wrong := overall[0]["already_wrong"]:
            yield f"Left out: {counted(wrong, 'image')} that the model gets wrong without a fault."
        if errors := overall[0]["errors"]:
            yield (
                f"There were errors on {counted(errors, 'image')}. Such an image is left out of "
                "the rates, and counts as changed in a gate."
            )
        if nan := sum(facts["nan"] or 0 for facts in overall):
            yield f"The model returned NaN in {counted(nan, 'trial')}, which counts as a change."
        if any(facts["images"] and not facts["exact"] for facts in overall):
            yield f"Placements were sampled with seed {found.job.seed}."
        yield from found.notes

    def _resolution(self) -> Iterator[str]:
        own, given = ("{}x{}".format(*s) for s in (self.info.size, self.measurement.original_size))
        places = {fault.on for fault in parse_faults(list(self.measurement.maps))}
        if "original" in places:
            yield f"With on=original, a fault lies on the image as given (the first is {given})."
        if places == {"original", "input"}:
            yield f"The others lie on the model's {own} input."
        elif "input" in places:
            resizing = f", after resizing from {given}. With on=original they lie before that"
            yield f"The faults lie on the model's {own} input{resizing if own != given else ''}."


def _cells(rate: FaultRate) -> list[str]:
    if not (counts := rate.counts):
        return [rate.fault, DASH, DASH, DASH]
    affected = f"{sum(count.changed > 0 for count in counts):,} of {len(counts):,}"
    trials = sorted({count.trials for count in counts})
    amount = " to ".join(dict.fromkeys(f"{number:,}" for number in (trials[0], trials[-1])))
    placements = f"all {amount}" if rate.is_exact else f"a sample of {amount}"
    return [rate.fault, str(rate), affected, placements]
