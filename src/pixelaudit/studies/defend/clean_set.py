"""The clean images on which defences and detectors are measured, each with its digest."""

import numpy as np

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.core.resize import frame
from pixelaudit.core.streams import image_digest
from pixelaudit.data import Dataset
from pixelaudit.data.labels import match_labels
from pixelaudit.models import Model
from pixelaudit.store import RunReader
from pixelaudit.studies.source import stored_dataset

_MOST_IMAGES = 2000


def kept_images(run: RunReader) -> tuple[Dataset, list[str]]:
    paths = run.kept_pictures()
    if not (kept := [sample for sample in run.samples() if sample.index in paths]):
        raise InputError(f"{run.folder} kept no sample of its clean images: give them (--data)")
    names, labels = [sample.name for sample in kept], [sample.label for sample in kept]
    data = stored_dataset(run, names, [paths[sample.index] for sample in kept], labels)
    return data, [sample.digest or "" for sample in kept]


def given_images(dataset: Dataset, model: Model, seed: int) -> tuple[Dataset, list[str]]:
    """A sample of them, framed for the model and labelled with its class indices."""
    assert model.classes is not None
    label_of, _, _ = match_labels(dataset, model.classes)
    indices = dataset.sample(_MOST_IMAGES, seed)

    def read(place: int) -> Pixels:
        return frame(dataset.require(indices[place]), model.framing)

    names = [dataset.names[index] for index in indices]
    digests = [image_digest(read(place)) for place in range(len(indices))]
    labels = None if label_of is None else np.array(list(map(label_of, indices)))
    channels = model.framing.channels or 3
    return Dataset(dataset.source, names, read, channels, labels, has_model_indices=True), digests
