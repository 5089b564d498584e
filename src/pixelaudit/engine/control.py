"""The control of a file attack: the clean photo, only saved again, and asked in the same way."""

from dataclasses import replace

import numpy as np

from pixelaudit.core.arrays import Floats
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.outcome import Status, StopReason
from pixelaudit.core.resize import frame
from pixelaudit.core.text import counted
from pixelaudit.core.upload import Upload, decode
from pixelaudit.engine.prepare import Setup
from pixelaudit.engine.subjects import Item, Unattacked, as_subject, read_item
from pixelaudit.models.service import Service
from pixelaudit.oracle.access import Access
from pixelaudit.oracle.confirmation import Judge
from pixelaudit.oracle.search import Subject

_TRIED_PHOTOS = 8


def saved_again(
    item: Item, subject: Subject, upload: Upload, access: Access, service: Service | None
) -> Subject | Unattacked:
    """A subject whose clean image is the photo, if that is still answered rightly."""
    assert item.photo is not None
    photo, judge = item.photo, access.clean_judge
    if max(photo.shape) > upload.longest_side:
        return item.error(f"a {upload.format} file cannot hold a photo of this size")
    file = None if upload.is_lossless and service is None else upload.encode(photo)
    received = frame(photo if file is None else decode(file), judge.model.framing.for_files)

    def ask(_: slice) -> list[Floats]:
        is_same = np.array_equal(received, subject.clean)
        own = subject.logits if is_same else judge.logits([received])[0]
        return [own if service is None or file is None else service.logits(file, own)]

    [logits] = access.breaker.each(ask, 1)
    found = as_subject(replace(item, sample=subject.sample), logits, subject.rule)
    if isinstance(found, Subject):
        return replace(found, sample=subject.sample, clean=photo)
    reason = StopReason.SAVED_AGAIN if found.status == Status.ALREADY_WRONG else found.reason
    return replace(found, sample=subject.sample, reason=reason)


def require_agreement(
    service: Service, setup: Setup, indices: list[int], upload: Upload, allow_chance: bool
) -> None:
    """A judge that numbers its classes otherwise would make every photo look wrong."""
    judge, agreements, disagreement = Judge(setup.model), list[bool](), ""
    for index in indices[:: len(indices) // _TRIED_PHOTOS + 1]:
        item = read_item(setup, index, with_photo=True)
        if item.photo is None or max(item.photo.shape) > upload.longest_side:
            continue
        file = upload.encode(item.photo)
        try:
            [own] = judge.logits([frame(decode(file), setup.model.framing.for_files)])
            rows = np.stack([service.logits(file, own), own])
            answers = [np.flatnonzero(row).tolist() for row in setup.model.rule.chosen(rows)]
        except ModelError as error:
            if agreements:  # it works, so this photo alone ends in an error
                continue
            raise InputError(
                f"{item.sample.name} could not be judged as a file ({error})"
            ) from error
        agreements.append(answers[0] == answers[1])
        if not agreements[-1]:
            theirs, ours = (", ".join(map(setup.classes.name, a)) or "no label" for a in answers)
            disagreement = f"for {item.sample.name} it says {theirs}, and the model says {ours}"
    if 2 * sum(agreements) < len(agreements) and len(agreements) > 1 and not allow_chance:
        raise InputError(
            f"the judge {service.name} agrees with {setup.model.name} on {sum(agreements)} of "
            f"{counted(len(agreements), 'clean photo')}: {disagreement}. Check the order of the "
            "classes, --resize, --mean and --std. --allow-chance (allow_chance=True) goes on "
            "regardless"
        )
