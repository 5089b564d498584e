"""What is known of each image beforehand: its label or labels, and its target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, UnreadableError
from pixelaudit.core.outcome import Sample
from pixelaudit.data.dataset import Dataset, Numbers
from pixelaudit.data.label_sets import LabelsOf
from pixelaudit.data.labels import LabelOf, match_labels


@dataclass(frozen=True)
class Labelling:
    """Each takes an image's index, and gives the model's own class numbers."""

    label_of: LabelOf | None = None
    labels_of: LabelsOf | None = None  # in place of that, for a model with several labels
    target_of: LabelOf | None = None

    def describe(self, sample: Sample) -> Sample:
        index, details = sample.index, dict[str, object]()
        if self.labels_of is not None:
            details["labels"] = self.labels_of(index)
        if self.target_of is not None:
            details["target"] = self.target_of(index)
        label = None if self.label_of is None else self.label_of(index)
        return replace(sample, label=label, details=details)

    def classes_of(self, index: int) -> list[int]:
        """There are none for an item that cannot be read, and holds its label itself."""
        try:
            if self.labels_of is not None:
                return self.labels_of(index)
            return [] if self.label_of is None else [self.label_of(index)]
        except UnreadableError:
            return []


def match_targets(targets: Dataset, dataset: Dataset, classes: Classes) -> LabelOf:
    """`targets` are the same images, with their targets in place of their labels."""
    target_of, *_ = match_labels(targets, classes)
    if target_of is None:
        raise InputError("the targets name no class for any image")
    places = {name: place for place, name in enumerate(targets.names)}
    if missing := next((name for name in dataset.names if name not in places), None):
        raise InputError(f"the targets have no row for the image {missing}")
    if list(targets.names) == list(dataset.names):  # two images may have one name
        return target_of
    return lambda index: target_of(places[dataset.names[index]])


def sample_among(
    dataset: Dataset, is_wanted: Callable[[int], bool], limit: int | None, seed: int,
    including: Sequence[int],
) -> list[int]:  # fmt: skip
    """As `Dataset.sample`, from some of the images."""
    wanted = list(filter(is_wanted, range(len(dataset))))
    labels = None if dataset.labels is None else dataset.labels[wanted]
    part = replace(dataset, names=Numbers(len(wanted)), labels=labels)
    kept = set(including)
    places = [place for place, index in enumerate(wanted) if index in kept]
    return [wanted[place] for place in part.sample(limit, seed, places)]
