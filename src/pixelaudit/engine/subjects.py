"""Reads the images, and sorts out those that there is no point in attacking."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.goal import softmax
from pixelaudit.core.outcome import Outcome, Sample, Status
from pixelaudit.core.resize import frame
from pixelaudit.core.streams import image_digest
from pixelaudit.data.dataset import Dataset, UnreadableError
from pixelaudit.data.labels import LabelOf
from pixelaudit.engine.job import Subject
from pixelaudit.engine.verify import Judge


@dataclass(frozen=True)
class Unattacked:
    sample: Sample
    status: Status
    reason: str = ""
    clean: Pixels | None = None

    def outcome(self, attack: str) -> Outcome:
        return Outcome(self.sample, attack, self.status, reason=self.reason)


def subjects(
    judge: Judge, dataset: Dataset, label_of: LabelOf | None, indices: Sequence[int]
) -> Iterator[Subject | Unattacked]:
    for start in range(0, len(indices), judge.batch_size):
        images: dict[Sample, Pixels] = {}
        for index in indices[start : start + judge.batch_size]:
            sample = Sample(index, dataset.names[index])
            try:
                sample = replace(sample, label=None if label_of is None else label_of(index))
                images[sample] = frame(dataset.read(index), judge.model.framing)
            except UnreadableError as error:
                yield Unattacked(sample, Status.ERROR, str(error))
        yield from map(_judge, images, images.values(), judge.logits([*images.values()]))


def _judge(sample: Sample, clean: Pixels, logits: Floats) -> Subject | Unattacked:
    if not np.isfinite(logits).all():
        return Unattacked(sample, Status.ERROR, "the model returned NaN or infinity")
    prediction = int(logits.argmax())
    label = prediction if sample.label is None else sample.label
    confidence = float(softmax(logits)[prediction])
    sample = Sample(sample.index, sample.name, label, prediction, confidence, image_digest(clean))
    if prediction != label:
        return Unattacked(sample, Status.ALREADY_WRONG, clean=clean)
    return Subject(sample, clean, logits)
