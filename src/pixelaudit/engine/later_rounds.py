"""Decides what a later round does with each image that is still standing.

It reads only what the rounds before it stored, and takes images in the order of their digests. So
the order of the data, the workers and resuming do not change what it decides.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pixelaudit.attacks.base import Access, Attack, Round
from pixelaudit.attacks.l0.pixel.constants import SWEPT_QUERIES
from pixelaudit.core.arrays import Ints, corner_colours
from pixelaudit.core.threat import L0
from pixelaudit.engine.escalation import families, steps_of
from pixelaudit.engine.plan import Plan
from pixelaudit.engine.subjects import Assignment
from pixelaudit.store import AttackRecord, RunReader, queries
from pixelaudit.store.queries import Standing, Win

# An Lp spot check takes one image in so many, within these bounds.
_ONE_IN, _FEWEST_CHECKED, _MOST_CHECKED = 16, 2, 16
# All corners are shared out only if no image gets more than this: for one budget, and for several.
_LARGEST_SHARE, _LARGEST_SHARE_FOR_SEVERAL = 24, SWEPT_QUERIES
_WINNERS_OF_A_KIND, _COLOURS_OF_A_POSITION = 8, 2


class Lessons(NamedTuple):
    assignments: dict[int, dict[str, Assignment]]  # for each image that they concern, by family
    better: set[str]  # the names of the searches that outdid the first round


def lessons_for(run: RunReader, plan: Plan, round: Round) -> Lessons:
    groups = {
        family[0].family: (family, queries.standing(run, _records(run, family)))
        for family in families(plan.attacks)
        if family[0].escalates
    }
    better = {
        name
        for _, rows in groups.values()
        for row in rows
        for name in row.details.get("outdone_by", ())
    }
    found: dict[int, dict[str, Assignment]] = defaultdict(dict)
    for name, (family, rows) in groups.items():
        if not (steps := steps_of(family, plan.model, round, better)):
            continue
        is_sparse = isinstance(family[0].threat_model, L0)
        winners = _winning_pixels(run, family) if is_sparse and round == Round.FOLLOW_UP else None
        facts = [run.info.images, *map(str, family)]
        heeded = better & {step.stage.if_outdone_by for step in steps}
        if round == Round.FOLLOW_UP:
            facts += sorted(heeded) + ([] if winners is None else winners.tolist())
        lesson = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
        images: dict[int, list[Standing]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: (row.digest, row.sample)):
            # One that a later round has fooled keeps its place, so that a resume decides alike.
            if row.is_open or _has_had(row, round, lesson) or _was_fooled_later(row, round, run):
                images[row.sample].append(row)
        chosen: dict[int, Ints | None] = {}
        if round == Round.FOLLOW_UP:
            chosen = dict.fromkeys(images if heeded or winners is not None else (), winners)
        elif is_sparse:
            largest = _LARGEST_SHARE if len(family) == 1 else _LARGEST_SHARE_FOR_SEVERAL
            chosen.update(_corners_shared_out(run, [own[0] for own in images.values()], largest))
        else:
            chosen = dict.fromkeys(_most_suspect(run, family, images, plan.model.access))
        for index, hints in chosen.items():
            due = [r.attack for r in images[index] if r.is_open and not _has_had(r, round, lesson)]
            found[index][name] = Assignment(due, hints, lesson)
    digests = {row.sample: row.digest for _, rows in groups.values() for row in rows}
    return Lessons(
        {index: found[index] for index in sorted(found, key=digests.__getitem__)}, better
    )


def _records(run: RunReader, family: Sequence[Attack]) -> list[AttackRecord]:
    return [record for record in run.attacks if record.text in map(str, family)]


def _has_had(row: Standing, round: Round, lesson: str) -> bool:
    return bool(row.details.get("lessons", {}).get(round.name) == lesson)


def _was_fooled_later(row: Standing, round: Round, run: RunReader) -> bool:
    """Not before the run gained images, because then its later rounds begin again."""
    return bool(row.details.get("round", 0) > round and row.details["images"] == run.info.images)


def _most_suspect(
    run: RunReader, family: Sequence[Attack], images: dict[int, list[Standing]], access: Access
) -> list[int]:
    """Those that stand against the largest budget, and that the first round moved least.

    Only an example can show that scores mislead, so without gradients the nearest are taken too.
    """
    radii = {str(attack): attack.threat_model.radius for attack in family}
    # Rounded, so that a score's last bits do not decide.
    stands = {
        index: max((radii[row.attack], round(row.details.get("margin_left", 1), 2)) for row in rows)
        for index, rows in images.items()
    }
    count = min(max(math.ceil(run.info.images / _ONE_IN), _FEWEST_CHECKED), _MOST_CHECKED)
    least_moved = sorted(stands, key=stands.__getitem__, reverse=True)[:count]
    nearest = sorted(stands, key=lambda index: (-stands[index][0], stands[index][1]))[:count]
    return least_moved + nearest if access == "scores" else least_moved


def _corners_shared_out(
    run: RunReader, images: list[Standing], largest: int
) -> Iterator[tuple[int, Ints]]:
    """A trigger may give no sign until it is hit. It works on any image, so one sweep finds it.

    It does nothing to its own class, so two teams with no class in common sweep from either end,
    each as far as it can.
    """
    height, width, channels = run.info.size
    palette = corner_colours(channels)
    count = height * width * len(palette)
    if count > largest * len(images):
        return
    teams: tuple[list[Standing], ...] = [], []
    for label, _ in Counter(image.label for image in images).most_common():
        min(teams, key=len).extend(image for image in images if image.label == label)
    for team, order in zip(teams, (np.arange(count), np.arange(count)[::-1]), strict=True):
        for turn, image in enumerate(team[:count]):
            positions, corners = np.divmod(order[turn :: len(team)][:largest], len(palette))
            yield image.sample, np.column_stack([positions, palette[corners]])


def _winning_pixels(run: RunReader, family: Sequence[Attack]) -> Ints | None:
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
    if not pixels:
        return None
    width = run.info.size[1]
    return np.array([(row * width + column, *rgb) for row, column, *rgb in dict.fromkeys(pixels)])


def _most_frequent(wins: list[Win]) -> Iterator[tuple[int, ...]]:
    pixels = Counter(pixel for win in wins for pixel in win.pixels)
    positions = Counter(pixel[:2] for pixel in pixels.elements())
    for position, count in positions.most_common(_WINNERS_OF_A_KIND):
        colours = [pixel for pixel, _ in pixels.most_common() if pixel[:2] == position]
        yield from colours[:_COLOURS_OF_A_POSITION] if count > 1 else ()
