"""The train and test sets."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Ints, Pixels, images_within
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError
from pixelaudit.core.framing import Framing
from pixelaudit.core.resize import frame
from pixelaudit.data import Dataset, open_data
from pixelaudit.data.cifar import from_cifar
from pixelaudit.data.labels import match_labels
from pixelaudit.metrics.rates import Rate
from pixelaudit.models import Model
from pixelaudit.oracle.confirmation import fastest_judge

_FEWEST, _MOST_HELD_OUT, _MOST_BYTES, _MOST_CLASSES = 10, 5000, 8 * 2**30, 100_000
Part = tuple[Dataset, Sequence[int]]  # some of its images


@dataclass(frozen=True)
class LabelledImages:
    images: Pixels
    labels: Ints

    @cached_property
    def digest(self) -> str:
        digest = sha256(self.images.data)
        digest.update(self.labels.data)
        return digest.hexdigest()


def split(data: Any, labels: Any, test: Any, seed: int, **depth: Any) -> tuple[Part, Part]:
    """The train and test sets. Without `test`, a tenth is held out."""
    if isinstance(data, str) and data == "cifar10":
        data, test = "cifar10:train", "cifar10:test" if test is None else test
    elif isinstance(data, str | os.PathLike) and labels is None:
        # To a run, CIFAR-10's folder means its test batch.
        folder = Path(data).expanduser()
        if (batches := sorted(folder.glob("data_batch_*.bin"))) and any(
            folder.glob("test_batch.bin")
        ):
            data, test = from_cifar(batches), folder if test is None else test
    dataset = open_data(data, labels, **depth)
    if len(dataset) < _FEWEST:
        raise InputError(f"training needs at least {_FEWEST} images, and there are {len(dataset)}")
    if test is not None:
        other = open_data(*(test if isinstance(test, tuple) else [test]), **depth)
        return (dataset, range(len(dataset))), (other, range(len(other)))
    held = dataset.sample(min(len(dataset) // 10, _MOST_HELD_OUT), seed)
    return (dataset, np.setdiff1d(range(len(dataset)), held).tolist()), (dataset, held)


def classes_of(dataset: Dataset) -> Classes:
    """Those that a new network gets."""
    names = dataset.label_names
    if names is not None and len(names) > 1:
        return Classes(len(names), tuple(names))
    label_of, _, _ = match_labels(dataset, Classes(_MOST_CLASSES))
    labels = set() if label_of is None else set(map(label_of, range(len(dataset))))
    if len(labels) < 2:
        raise InputError(f"training needs labels of two classes, and {dataset.source} lacks them")
    return Classes(max(labels) + 1)


def read_both(
    parts: tuple[Part, Part], framing: Framing, classes: Classes
) -> tuple[LabelledImages, LabelledImages]:
    """A test image that is also in the train set is left out."""
    train_set, test_set = (_read(part, framing, classes) for part in parts)
    seen = {hash(image.tobytes()) for image in train_set.images}
    is_new = np.array([hash(image.tobytes()) not in seen for image in test_set.images], bool)
    if not is_new.any():
        raise InputError("every test image is also a training image: give others with --test")
    return train_set, LabelledImages(test_set.images[is_new], test_set.labels[is_new])


def _read(part: Part, framing: Framing, classes: Classes) -> LabelledImages:
    dataset, indices = part
    label_of, _, _ = match_labels(dataset, classes)
    if label_of is None:
        raise InputError(f"training needs labels, and {dataset.source} has none")
    assert framing.size is not None
    shape = len(indices), *framing.size, framing.channels or 3
    if np.prod(shape) > _MOST_BYTES:
        raise InputError(
            f"{shape[0]:,} such images are past the limit of 8 GiB for training: give fewer"
        )
    images, labels = np.empty(shape, np.uint8), np.empty(shape[0], np.int64)
    for row, index in enumerate(indices):
        images[row], labels[row] = frame(dataset.require(index), framing), label_of(index)
    return LabelledImages(images, labels)


def accuracy_of(model: Model, test_set: LabelledImages) -> Rate:
    judge = fastest_judge(model, test_set.images[0], images_within(2**15, test_set.images[0].shape))
    return Rate.of(
        np.array([*map(judge.model.rule.best, judge.logits(list(test_set.images)))])
        == test_set.labels
    )
