"""Adds one image after another to a measurement: its counts, and its part of each map."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from pixelaudit.core.arrays import Ints, Pixels
from pixelaudit.core.errors import InputError, ModelError, UnreadableError
from pixelaudit.core.outcome import model_failed
from pixelaudit.core.streams import image_digest
from pixelaudit.engine.prepare import Setup
from pixelaudit.engine.subjects import Item, read_item, subjects
from pixelaudit.oracle.access import Access
from pixelaudit.oracle.search import Subject
from pixelaudit.studies.faults.counts import NO_FAULT, Count, ImageCounts, Measurement
from pixelaudit.studies.faults.kinds import Fault, Shape
from pixelaudit.studies.faults.trials import FaultTrials

# A map's cells grow until each can expect this many trials, unless it has every placement.
_TRIALS_IN_A_CELL, _MOST_CELLS_A_SIDE = 200, 128


def original_shape(setup: Setup, indices: Sequence[int]) -> Shape:
    """That of the first image that can be read."""
    for index in indices:
        with suppress(UnreadableError):
            return setup.dataset.read(index).shape
    return setup.first.shape


@dataclass(frozen=True)
class Tally:
    setup: Setup
    access: Access
    trials: FaultTrials
    faults: Sequence[Fault]
    shapes: Mapping[str, Shape]  # of the first image, by what a fault may lie on

    @property
    def trials_per_image(self) -> int:
        return sum(self.trials.trials_of(fault, self.shapes[fault.on]) for fault in self.faults)

    def can_go_on(self, stored: Measurement, indices: Sequence[int]) -> bool:
        """Whether its images are the first of these. One that ended with errors starts anew."""
        if not stored.is_partial and any(image.error for image in stored.images):
            return False
        for image, index in zip(stored.images, indices, strict=False):
            item = read_item(self.setup, index)
            if (image.name, image.label, image.digest) != self._identity(item):
                return False
        return True

    def with_image(self, found: Measurement, index: int) -> Measurement:
        """A new measurement, so that an interruption never leaves half an image in one."""
        item = read_item(self.setup, index)
        image = ImageCounts(*self._identity(item))
        maps = found.maps or {str(f): self._empty_map(f, found.job.images) for f in self.faults}
        [subject] = subjects(self.access.clean_judge, self.access.breaker, [item])
        sample = subject.sample
        classes = sample.details.get("labels", None if sample.label is None else [sample.label])
        if (
            isinstance(subject, Subject)
            and (found_labels := sample.details.get("found")) is not None
        ):
            # One wrong label must not hide what a fault does to the others.
            classes = [label for label in classes if label in found_labels]
            subject = replace(subject, sample=replace(sample, details={"labels": found_labels}))
        if classes is not None and self.setup.only:
            classes = [label for label in classes if label in self.setup.only]
        image = replace(image, classes=classes)
        if not isinstance(subject, Subject):
            image = replace(image, error=subject.reason)
        else:
            added = {name: cells.copy() for name, cells in maps.items()}
            [counts] = self.access.breaker.each(lambda _: [self._count(subject, added)], 1)
            if isinstance(counts, ModelError):
                image = replace(image, error=model_failed(counts))
            elif isinstance(counts, str):
                image = replace(image, error=counts)
            else:
                image, maps = replace(image, counts=counts), added
        return replace(found, images=[*found.images, image], maps=maps)

    def _identity(self, item: Item) -> tuple[str, int | list[int] | None, str | None]:
        digest = None if item.clean is None else image_digest(item.clean)
        return item.sample.name, item.sample.details.get("labels", item.sample.label), digest

    def _count(self, subject: Subject, maps: dict[str, Ints]) -> dict[str, Count] | str:
        """Or why its original cannot take the faults."""
        images = {"input": subject.clean}
        try:
            for fault in (fault for fault in self.faults if fault.on == "original"):
                if "original" not in images:
                    images["original"] = self.setup.dataset.read(subject.sample.index)
                fault.check_fits(images["original"].shape)
        except (InputError, UnreadableError) as error:
            return str(error)
        self.trials.load(subject)
        counts = {str(f): self._count_one(f, images[f.on], maps[str(f)]) for f in self.faults}
        if self.setup.model.is_random:
            counts[NO_FAULT] = self.trials.without_fault()
        return counts

    def _count_one(self, fault: Fault, image: Pixels, cells: Ints) -> Count:
        """It adds to `cells`, which images of every size share."""
        (height, width), (_, down, across) = fault.site_grid(image.shape), cells.shape
        changed = trials = nan = 0
        for tried in self.trials.run(fault, image):
            rows, columns = np.divmod(tried.sites, width)
            places = rows * down // height, columns * across // width
            np.add.at(cells[0], places, tried.changed[:, None])
            np.add.at(cells[1], places, 1)
            changed, nan = changed + int(tried.changed.sum()), nan + int(tried.is_nan.sum())
            trials += len(tried.changed)
        is_whole = trials == fault.count_placements(image.shape)
        return Count(changed, trials, is_whole and not self.setup.model.is_random, nan)

    def _empty_map(self, fault: Fault, images: int) -> Ints:
        shape = self.shapes[fault.on]
        trials, grid = self.trials.trials_of(fault, shape), fault.site_grid(shape)
        is_whole = trials == fault.count_placements(shape)
        most = math.inf if is_whole else images * trials * fault.amount / _TRIALS_IN_A_CELL
        while max(grid) > _MOST_CELLS_A_SIDE or math.prod(grid) > max(most, 16):
            grid = -(-grid[0] // 2), -(-grid[1] // 2)
        return np.zeros((2, *grid), int)
