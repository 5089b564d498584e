"""Decides what a later round does with each image that is still standing.

It reads only what the rounds before it stored, and takes images in the order of their digests. So
the order of the data, the workers and resuming do not change what it decides.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pixelaudit.attacks.base import Attack, Round
from pixelaudit.attacks.l0.pixel.constants import SWEPT_QUERIES
from pixelaudit.core.arrays import Ints, corner_colours
from pixelaudit.core.threat import L0
from pixelaudit.engine.escalation import families, steps_of
from pixelaudit.engine.plan import Plan
from pixelaudit.store import AttackRecord, RunReader, queries
from pixelaudit.store.queries import Standing, Win

# An Lp spot check takes one image in so many, within these bounds.
_ONE_IN, _FEWEST_CHECKED, _MOST_CHECKED = 16, 2, 16
# All corners are shared out only if no image gets more than this: for one budget, and for several.
_LARGEST_SHARE, _LARGEST_SHARE_FOR_SEVERAL = 24, SWEPT_QUERIES
# A trigger does nothing to its own class, so a class with more than this share is not relied on.
_LARGE_CLASS = 0.25
_WINNERS_OF_A_KIND, _COLOURS_OF_A_POSITION = 8, 2


class Assignment(NamedTuple):
    attacks: list[str]  # those of its family that are still to have the round
    hints: Ints | None


class Lessons(NamedTuple):
    assignments: dict[int, dict[str, Assignment]]  # for each image that they concern, by family
    better: set[str]  # the names of the searches that outdid the first round


def lessons_for(run: RunReader, plan: Plan, round: Round) -> Lessons:
    groups = {
        family[0].family: (family, queries.standing(run, _records(run, family)))
        for family in families(plan.attacks)
        if family[0].takes_largest_first
    }
    better = {
        name
        for _, rows in groups.values()
        for row in rows
        for name in row.details.get("outdone_by", ())
    }
    found: dict[int, dict[str, Assignment]] = defaultdict(dict)
    for name, (family, rows) in groups.items():
        if not steps_of(family, plan.model, round, better):
            continue
        images: dict[int, list[Standing]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: (row.digest, row.sample)):
            if row.is_open or _has_had(row, round, run):
                images[row.sample].append(row)
        chosen: dict[int, Ints | None] = {}
        if isinstance(family[0].threat_model, L0) and round == Round.SPOT_CHECK:
            largest = _LARGEST_SHARE if len(family) == 1 else _LARGEST_SHARE_FOR_SEVERAL
            chosen.update(_corners_shared_out(run, [own[0] for own in images.values()], largest))
        elif isinstance(family[0].threat_model, L0):
            winners = _winning_pixels(run, family)
            chosen = dict.fromkeys(images if len(winners) else (), winners)
        elif round == Round.SPOT_CHECK:
            chosen = dict.fromkeys(_most_suspect(run, family, images))
        elif better:
            chosen = dict.fromkeys(images)
        for index, hints in chosen.items():
            due = [row.attack for row in images[index] if not _has_had(row, round, run)]
            found[index][name] = Assignment(due, hints)
    digests = {row.sample: row.digest for _, rows in groups.values() for row in rows}
    return Lessons(
        {index: found[index] for index in sorted(found, key=digests.__getitem__)}, better
    )


def _records(run: RunReader, family: Sequence[Attack]) -> list[AttackRecord]:
    return [record for record in run.attacks if record.text in map(str, family)]


def _has_had(row: Standing, round: Round, run: RunReader) -> bool:
    """A run that has gained images has more to learn from, so its later rounds begin again."""
    return row.details.get("images") == run.info.images and row.details["round"] >= round


def _most_suspect(
    run: RunReader, family: Sequence[Attack], images: dict[int, list[Standing]]
) -> list[int]:
    """Those that stand against the largest budget, and that the first round moved least."""
    radii = {str(attack): attack.threat_model.radius for attack in family}

    def suspicion(index: int) -> tuple[float, float]:
        # Rounded, so that a score's last bits do not decide.
        return max(
            (radii[row.attack], round(row.details.get("margin_left", 1), 2))
            for row in images[index]
        )

    count = min(max(math.ceil(run.info.images / _ONE_IN), _FEWEST_CHECKED), _MOST_CHECKED)
    return sorted(images, key=suspicion, reverse=True)[:count]


def _corners_shared_out(
    run: RunReader, images: list[Standing], largest: int
) -> Iterator[tuple[int, Ints]]:
    """A trigger may give no sign until it is hit. It works on any image, so one sweep finds it."""
    if not images:
        return
    height, width, channels = run.info.size
    palette = corner_colours(channels)
    count = height * width * len(palette)
    [(commonest, size)] = Counter(image.label for image in images).most_common(1)
    teams = [images]
    if _LARGE_CLASS * len(images) < size < len(images):
        teams = [[i for i in images if (i.label == commonest) == side] for side in (True, False)]
    if any(count > largest * len(team) for team in teams):
        teams = [images] if count <= largest * len(images) else []
    for team in teams:
        for turn, image in enumerate(team[:count]):
            positions, corners = np.divmod(np.arange(turn, count, len(team)), len(palette))
            yield image.sample, np.column_stack([positions, palette[corners]])


def _winning_pixels(run: RunReader, family: Sequence[Attack]) -> Ints:
    """Those that the sweep found, those that won most often, and those that won most clearly."""
    wins = queries.wins(run, _records(run, family), before_round=Round.FOLLOW_UP)
    alone = sorted(
        (win for win in wins if len(win.pixels) == 1), key=lambda win: -round(win.confidence, 3)
    )
    swept = [win for win in alone if win.round == Round.SPOT_CHECK]
    # The follow-up replaces the larger examples of a search for the fewest pixels.
    lasting = alone if family[0].threat_model.limit is None else wins
    pixels = [*_most_frequent(lasting)]
    pixels += [win.pixels[0] for group in (swept, alone) for win in group[:_WINNERS_OF_A_KIND]]
    width = run.info.size[1]
    return np.array([(row * width + column, *rgb) for row, column, *rgb in dict.fromkeys(pixels)])


def _most_frequent(wins: list[Win]) -> Iterator[tuple[int, ...]]:
    pixels = Counter(pixel for win in wins for pixel in win.pixels)
    positions = Counter(pixel[:2] for pixel in pixels.elements())
    for position, count in positions.most_common(_WINNERS_OF_A_KIND):
        colours = [pixel for pixel, _ in pixels.most_common() if pixel[:2] == position]
        yield from colours[:_COLOURS_OF_A_POSITION] if count > 1 else ()
