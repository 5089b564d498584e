"""The examples that a report shows: as many as fit, from every attack and class. Files go first."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from markupsafe import Markup

from pixelaudit.core.arrays import Pixels, amplified
from pixelaudit.core.errors import InputError
from pixelaudit.core.framing import Framing
from pixelaudit.core.outcome import Example, Outcome, PixelChange
from pixelaudit.core.resize import frame
from pixelaudit.core.threat import Norms
from pixelaudit.core.upload import Upload
from pixelaudit.store import AttackRecord, RunReader, queries

_MOST_CARDS, _MOST_BYTES, _MOST_RINGS = 600, 7_500_000, 200
_MARKUP_BYTES, _RING_BYTES = 1300, 120
# A larger file is linked in the run's folder. Each card of one takes a full-size photo to read.
_LARGEST_FILE, _MOST_FILE_PIXELS, _SHARE_OF_FILES = 1_500_000, 150_000_000, 2 / 3
_PNG, _PREVIEW, _PREVIEW_SIDE = Upload("png"), Upload("jpeg", 85), 256


@dataclass(frozen=True)
class Card:
    """Its outcome and its example are without their pixels."""

    outcome: Outcome
    example: Example
    size: tuple[int, ...]  # height and width
    changes: tuple[PixelChange, ...]  # those to ring
    pictures: list[Markup]  # clean and fooled, and the perturbation amplified if it has no rings
    upload: Upload | None
    compressed: Norms  # of the difference that is left in the file
    is_linked: bool  # the page has only a preview of it

    @property
    def file_name(self) -> str:
        return PurePosixPath(self.example.path or "").name

    @property
    def weight(self) -> int:
        return sum(map(len, self.pictures)) + _MARKUP_BYTES + _RING_BYTES * len(self.changes)


def cards_of(run: RunReader) -> list[Card]:
    on_files = [attack for attack in run.attacks if attack.upload]
    at_input = [attack for attack in run.attacks if not attack.upload]
    share = _SHARE_OF_FILES if at_input else 1
    files = list(_cards(run, on_files, int(share * _MOST_CARDS), share * _MOST_BYTES))
    room = _MOST_BYTES - sum(card.weight for card in files)
    return [*files, *_cards(run, at_input, _MOST_CARDS - len(files), room)]


def _cards(run: RunReader, attacks: list[AttackRecord], most: int, room: float) -> Iterator[Card]:
    records, pixels = {attack.text: attack for attack in attacks}, 0
    for attack, sample, rank in queries.examples_in_turns(run, attacks, most):
        try:
            [outcome] = run.outcomes(attack, sample, rank)
        except InputError:  # a picture was deleted; the figures do not need it
            continue
        card = _card(outcome, records[attack])
        room -= card.weight
        if room < 0 or pixels > _MOST_FILE_PIXELS:
            return
        pixels += card.size[0] * card.size[1] if card.upload else 0
        yield card


def _card(outcome: Outcome, attack: AttackRecord) -> Card:
    [example], upload = outcome.examples, attack.upload
    clean, image, file = example.clean, example.image, example.file
    is_ringed = attack.norm == "pixels" and example.size.pixels <= _MOST_RINGS
    shown = [clean, image] if upload is None else [_shrunk(clean), _shrunk(image)]
    shown += [] if is_ringed else [amplified(*shown)]
    kind = _PNG if upload is None else _PREVIEW
    pictures = [_address(kind.encode(pixels), kind) for pixels in shown]
    is_linked = len(file or b"") > _LARGEST_FILE
    if upload and file and not is_linked:
        pictures[1] = _address(file, upload)
    is_lossy = upload is not None and not upload.is_lossless
    nothing = clean[:0, :0].copy()
    return Card(
        replace(outcome, examples=()),
        replace(example, image=nothing, clean=nothing, file=None),
        clean.shape[:2],
        example.changes if is_ringed else (),
        pictures,
        upload,
        Norms.between(clean, image) if is_lossy else example.size,
        is_linked,
    )


def _shrunk(photo: Pixels) -> Pixels:
    scale = min(_PREVIEW_SIDE / max(photo.shape[:2]), 1)
    height, width = (max(round(side * scale), 1) for side in photo.shape[:2])
    return frame(photo, Framing((height, width)))


def _address(file: bytes, kind: Upload) -> Markup:
    return Markup(f"data:image/{kind.format};base64,{base64.b64encode(file).decode()}")
