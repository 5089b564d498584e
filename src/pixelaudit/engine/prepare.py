"""Fits a model, data and attacks together, and refuses what cannot work before anything starts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from pixelaudit.attacks.base import Attack
from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, UnreadableError
from pixelaudit.core.framing import parse_size
from pixelaudit.core.outcome import TARGETS_BY_IMAGE
from pixelaudit.core.region import Region
from pixelaudit.core.resize import frame
from pixelaudit.core.rule import Rule
from pixelaudit.data.dataset import Dataset
from pixelaudit.data.label_sets import match_label_sets
from pixelaudit.data.labels import LabelOf, match_labels
from pixelaudit.engine.certifiable import why_not_certifiable
from pixelaudit.engine.labelling import Labelling, match_targets, sample_among
from pixelaudit.models import Model
from pixelaudit.models.calibration import calibrate

_MEASURED = 256


@dataclass(frozen=True)
class Setup:
    model: Model  # calibrated
    classes: Classes
    dataset: Dataset
    labelling: Labelling
    first: Pixels  # an image as the model gets it
    notes: list[str]
    is_resized: bool = False  # some image's pixels are not the model's
    only: tuple[int, ...] = ()  # the classes to attack, if not all
    clean_logits: Mapping[int, Floats] = field(default_factory=dict)  # known so far, by image

    @property
    def label_of(self) -> LabelOf | None:
        return self.labelling.label_of

    def sample(self, limit: int | None, seed: int, including: Sequence[int]) -> list[int]:
        """Indices of images of the classes to attack."""

        def is_wanted(index: int) -> bool:
            return not set(self.only).isdisjoint(self.labelling.classes_of(index))

        if not (indices := sample_among(self.dataset, is_wanted, limit, seed, including)):
            names = " or ".join(map(self.classes.name, self.only))
            raise InputError(f"no image in {self.dataset.source} is labelled {names}")
        return indices


def prepare(
    model: Model, dataset: Dataset, indices: Sequence[int], attacks: Sequence[Attack],
    only: int | str | Sequence[int | str] = (), targets: Dataset | None = None,
    region: Region | None = None,
) -> Setup:  # fmt: skip
    original = _first_readable(dataset, indices)
    has_size = model.framing.size is not None
    spread = [*indices[:8], *indices[:: len(indices) // _MEASURED + 1]]
    if not has_size and model.framing.resizer is None:
        # Any one image's size would be an arbitrary choice, and the result would hang on it.
        sizes = dataset.two_sizes(spread)
        if len(sizes) > 1:
            found = " and ".join(f"{name} is {h}x{w}" for (h, w), name in sizes.items())
            raise InputError(f"the images differ in size ({found}): give the model's with --size")
        dataset = _of_one_size(dataset, parse_size(original.shape[:2]))
    model = calibrate(model, original, dataset.channels, _classes_in(dataset))
    assert model.classes is not None
    labelling, classes, notes = _labelling(model, dataset, targets)
    chosen = tuple(sorted(set(map(classes.index, np.ravel(np.asarray(only, object))))))
    if chosen and not dataset.has_labels:
        raise InputError("to take only some classes, the images need labels")
    if model.rule.is_multi_label:
        model = replace(model, rule=replace(model.rule, watched=chosen))
    notes += _notes_on_scope(model.rule, classes, chosen, region)
    if not dataset.has_labels and model.doubt:
        raise InputError(f"without labels, {model.name} cannot be audited: {model.doubt}")
    first = frame(original, model.framing)
    if model.framing.resizer is not None and not has_size:
        for index in spread[:16]:  # refuses a second size before any work is done
            with suppress(UnreadableError):
                frame(dataset.read(index), model.framing)
    height, width, channels = first.shape
    sizes_seen = {original.shape[:2], *(dataset.two_sizes(spread) if has_size else ())}
    if is_resized := sizes_seen != {(height, width)} or model.framing.resize is not None:
        notes.append(
            f"Images were resized to {height}x{width}, where their pixels are counted. An example "
            "of that size is the network's input, and may not survive being resized again."
        )
    if channels < original.shape[2]:
        notes.append("The model takes one channel, so colour images were made grey.")
    if model.is_random:
        notes.append(
            "The model is random: it gives different scores for the same image. Its answer is the "
            "commonest of 20, and an example must fool it in 18 of 20 tries."
        )
    if model.asks_alone:
        notes.append("The model's scores depend on the batch, so each image is shown to it alone.")
    if model.returns_nan:
        notes.append("The model returns NaN for black, white or noise, so some searches may fail.")
    if model.masking is not None:
        model.require_one_class("masking")
        notes.append(f"Behind masking, each query takes {model.masking.views:,} forward passes.")
    for attack in attacks:
        pixels = attack.threat_model.radius
        if attack.certifies and (problem := why_not_certifiable(model, first, pixels)):
            raise InputError(f"{model.name} cannot be certified, because {problem}")
        attack.check_fits(first.shape if region is None else region.shape_in(first.shape))
        attack.check_rule(model.rule, has_region=region is not None)
        if attack.required_confidence and model.output == "labels":
            raise InputError(f"{attack} needs scores, and {model.name} gives only its answer")
        if attack.target == "given" and targets is None:
            raise InputError(f"{attack} needs a target for each image: give --targets (targets=)")
        if attack.file and is_windowed(dataset):
            raise InputError(
                f"{attack} writes 8-bit files, which a service would not read as it does data "
                "with --bits or --window: leave out its file option"
            )
        notes += [note for note in attack.notes() if note not in notes]
        if attack.target is not None and attack.target not in ("all", *TARGETS_BY_IMAGE):
            target = classes.index(attack.target)
            if model.rule.watched and target not in model.rule.watched:
                raise InputError(f"{attack} aims at a label that --only leaves out")
    model, notes = replace(model, classes=classes), [*dataset.notes, *notes]
    if targets is not None and all(attack.target != "given" for attack in attacks):
        raise InputError("no attack takes the targets that were given: add target=given to one")
    return Setup(model, classes, dataset, labelling, first, notes, is_resized, chosen)


def is_windowed(dataset: Dataset) -> bool:
    return "bits" in dataset.paths or "window" in dataset.paths


def _labelling(
    model: Model, dataset: Dataset, targets: Dataset | None
) -> tuple[Labelling, Classes, list[str]]:
    assert model.classes is not None
    if model.rule.is_multi_label:
        labels_of, classes, notes = match_label_sets(dataset, model.classes)
        labelling = Labelling(labels_of=labels_of)
    else:
        label_of, classes, notes = match_labels(dataset, model.classes)
        labelling = Labelling(label_of)
    if targets is not None:
        labelling = replace(labelling, target_of=match_targets(targets, dataset, classes))
    return labelling, classes, notes


def _notes_on_scope(
    rule: Rule, classes: Classes, only: Sequence[int], region: Region | None
) -> Iterator[str]:
    if not rule.is_argmax:
        yield rule.in_words(classes.name(1))
    names = " or ".join(map(classes.name, only))
    if rule.is_multi_label and not only:
        yield "An image is right if all of its labels are."
    elif rule.is_multi_label:
        yield f"Only images with {names} were audited, and the only error is to miss that."
    elif only:
        yield f"Only images of {names} were audited."
    if region is not None:
        yield f"Attacks could change only {region}."


def _classes_in(dataset: Dataset) -> Classes | None:
    """Those that the data names. Numbers settle them only if none is missing, from 0 up."""
    names = dataset.label_names
    if names is not None and not all(name.isdecimal() for name in names):
        return Classes(len(names), tuple(names)) if len(names) > 1 else None
    if names is None and dataset.labels is None:
        return None
    numbers = np.unique(np.array(dataset.labels if names is None else list(map(int, names))))
    is_complete = len(numbers) > 1 and np.array_equal(numbers, np.arange(len(numbers)))
    return Classes(len(numbers)) if is_complete else None


def _of_one_size(dataset: Dataset, size: tuple[int, int]) -> Dataset:
    """Only some images are measured at the start, so that a large set starts at once."""

    def read(index: int) -> Pixels:
        if (image := dataset.read(index)).shape[:2] != size:
            raise UnreadableError("of another size than the first: give the model's with --size")
        return image

    return replace(dataset, read=read)


def _first_readable(dataset: Dataset, indices: Sequence[int]) -> Pixels:
    problem = ""
    for index in indices:
        try:
            return dataset.read(index)
        except UnreadableError as error:
            problem = problem or f"{dataset.names[index]} is {error}"
    raise InputError(f"no image in {dataset.source} can be read: {problem}")
