"""The examples that a report shows: as many as fit, from every attack and class."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from markupsafe import Markup

from pixelaudit.core.arrays import amplified
from pixelaudit.core.errors import InputError
from pixelaudit.core.outcome import Example, Outcome, PixelChange
from pixelaudit.core.png import encode_png
from pixelaudit.store import RunReader, queries

_MOST_CARDS, _MOST_BYTES, _MOST_RINGS = 600, 7_500_000, 200
_MARKUP_BYTES, _RING_BYTES = 1300, 120


@dataclass(frozen=True)
class Card:
    outcome: Outcome
    example: Example
    changes: tuple[PixelChange, ...]  # those to ring
    pictures: list[Markup]  # clean and fooled, and the perturbation amplified if it has no rings

    @property
    def file_name(self) -> str:
        return PurePosixPath(self.example.path or "").name


def cards_of(run: RunReader) -> Iterator[Card]:
    room = _MOST_BYTES
    norms = {attack.text: attack.norm for attack in run.attacks}
    for attack, sample, rank in queries.examples_in_turns(run, _MOST_CARDS):
        try:
            [outcome] = run.outcomes(attack, sample, rank)
        except InputError:  # a picture was deleted; the figures do not need it
            continue
        [example] = outcome.examples
        is_ringed = norms[attack] == "pixels" and example.size.pixels <= _MOST_RINGS
        shown = [example.clean, example.image]
        if not is_ringed:
            shown.append(amplified(example.clean, example.image))
        pictures = [Markup(base64.b64encode(encode_png(pixels)).decode()) for pixels in shown]
        changes = example.changes if is_ringed else ()
        room -= sum(map(len, pictures)) + _MARKUP_BYTES + _RING_BYTES * len(changes)
        if room < 0:
            return
        yield Card(outcome, example, changes, pictures)
