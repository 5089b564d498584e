"""The clean images on which defences and detectors are measured."""

from dataclasses import dataclass, replace

import numpy as np

from pixelaudit.core.arrays import Ints
from pixelaudit.core.errors import InputError
from pixelaudit.core.framing import Framing
from pixelaudit.core.resize import frame
from pixelaudit.core.streams import image_digest
from pixelaudit.data import Dataset
from pixelaudit.data.dataset import UnreadableError
from pixelaudit.data.labels import match_labels
from pixelaudit.models import Model
from pixelaudit.store import RunReader

_MOST_IMAGES = 2000
_KEPT = "SELECT name, label, digest, path FROM pictures JOIN samples ON id = sample ORDER BY id"


@dataclass(frozen=True)
class CleanSet:
    data: Dataset  # framed, with the model's class indices as labels if it has labels
    digests: list[str]

    @classmethod
    def of_run(cls, run: RunReader) -> "CleanSet":
        if not (rows := list(run.rows(_KEPT))):
            raise InputError(f"{run.folder} kept no sample of its clean images: give them (--data)")
        names, labels, digests, paths = map(list, zip(*rows, strict=True))
        data = Dataset(run.info.data, names, lambda i: run.picture(paths[i]), run.info.size[2])
        return cls(replace(data, labels=np.array(labels), has_model_indices=True), digests)

    @classmethod
    def of_data(cls, dataset: Dataset, model: Model, seed: int) -> "CleanSet":
        assert model.classes is not None
        label_of, _, _ = match_labels(dataset, model.classes)
        framing: Framing = model.framing
        digests = {}
        for index in dataset.sample(_MOST_IMAGES, seed):
            try:
                digests[index] = image_digest(frame(dataset.read(index), framing))
            except UnreadableError as error:
                raise InputError(f"{dataset.names[index]} is {error}") from error
        indices = list(digests)
        own: Ints | None = None if label_of is None else np.array(list(map(label_of, indices)))
        data = Dataset(
            dataset.source,
            [dataset.names[index] for index in indices],
            lambda i: frame(dataset.read(indices[i]), framing),
            framing.channels or 3,
            own,
            has_model_indices=True,
        )
        return cls(data, list(digests.values()))
