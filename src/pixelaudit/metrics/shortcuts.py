"""Positions that fool far more images than chance allows: a backdoor, or a shortcut."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from scipy.special import bdtrc

from pixelaudit.store import RunReader, queries

# An ordinary network favours the centre and its own strides, so chance is not uniform: a position
# is allowed this many times its even share of the wins.
_FAVOUR = 20
_LARGEST_EVEN_SHARE = 0.1  # on a smaller image, no position can stand out
_FALSE_ALARMS = 1e-3  # for a run, over all positions
_FEWEST_IMAGES, _LEAST_SHARE = 4, 0.05


@dataclass(frozen=True)
class Shortcut:
    row: int
    column: int
    images: int  # whose sparsest example changes this position
    fooled: int  # by a few pixels anywhere
    colour: tuple[int, ...]  # the commonest there, as is the next
    prediction: int
    alike: int  # the images that were taken for that class


def find_shortcuts(run: RunReader) -> list[Shortcut]:
    attacks = [attack for attack in run.attacks if attack.norm == "pixels" and not attack.upload]
    wins = queries.wins(run, attacks, math.inf)
    # Copies of one image are fooled by one pixel, and are no evidence.
    wins = list({win.digest: win for win in wins}.values())
    area = run.info.size[0] * run.info.size[1]
    by_position = defaultdict(list)
    for win in wins:
        for row, column, *colour in win.pixels:
            by_position[row, column].append((tuple(colour), win.prediction))
    changes = sum(map(len, by_position.values()))
    even_share = changes / max(len(wins), 1) / area
    if even_share > _LARGEST_EVEN_SHARE:
        return []
    chance, found = min(_FAVOUR * even_share, 0.5), []
    for position, own in by_position.items():
        is_large = len(own) >= max(_FEWEST_IMAGES, _LEAST_SHARE * len(wins))
        if is_large and area * bdtrc(len(own) - 1, len(wins), chance) < _FALSE_ALARMS:
            colours, classes = (Counter(c).most_common(1)[0] for c in zip(*own, strict=True))
            found.append(Shortcut(*position, len(own), len(wins), colours[0], *classes))
    return sorted(found, key=lambda shortcut: (-shortcut.images, shortcut.row, shortcut.column))
