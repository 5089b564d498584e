"""The examples that a report shows: as many as fit, from every attack and class."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from markupsafe import Markup

from pixelaudit.core.arrays import amplified
from pixelaudit.core.errors import InputError
from pixelaudit.core.outcome import SMALLER_BUDGET, Example, Outcome, PixelChange
from pixelaudit.store import RunReader
from pixelaudit.store.png import encode_png

_MOST_CARDS, _MOST_BYTES, _MOST_RINGS = 600, 7_500_000, 200
_MARKUP_BYTES, _RING_BYTES = 1300, 120
# Attacks take turns, and classes within each. An example that was handed on is shown once.
_IN_TURNS = """
SELECT text, sample, rank FROM (
    SELECT *, row_number() OVER (PARTITION BY attack ORDER BY in_class, label) AS turn FROM (
        SELECT attack, sample, rank, label,
            row_number() OVER (PARTITION BY attack, label ORDER BY rank, sample) AS in_class
        FROM examples JOIN outcomes USING (attack, sample) JOIN samples s ON s.id = sample
        WHERE reason != ?2
    ) WHERE in_class <= ?1
) JOIN attacks a ON a.id = attack ORDER BY turn, attack LIMIT ?1
"""


@dataclass(frozen=True)
class Card:
    outcome: Outcome
    example: Example
    changes: tuple[PixelChange, ...]  # those to ring
    pictures: list[Markup]  # clean and fooled, and the change amplified if it has no rings

    @property
    def file_name(self) -> str:
        return PurePosixPath(self.example.path or "").name


def cards_of(run: RunReader) -> Iterator[Card]:
    room = _MOST_BYTES
    norms = {attack.text: attack.norm for attack in run.attacks}
    for attack, sample, rank in list(run.rows(_IN_TURNS, _MOST_CARDS, SMALLER_BUDGET)):
        try:
            [outcome] = run.outcomes(attack, sample, rank)
        except InputError:  # a picture was deleted; the figures do not need it
            continue
        [example] = outcome.examples
        is_ringed = norms[attack] == "pixels" and example.size.pixels <= _MOST_RINGS
        shown = [
            example.clean,
            example.image,
            *([] if is_ringed else [amplified(example.clean, example.image)]),
        ]
        pictures = [Markup(base64.b64encode(encode_png(pixels)).decode()) for pixels in shown]
        changes = example.changes if is_ringed else ()
        room -= sum(map(len, pictures)) + _MARKUP_BYTES + _RING_BYTES * len(changes)
        if room < 0:
            return
        yield Card(outcome, example, changes, pictures)
