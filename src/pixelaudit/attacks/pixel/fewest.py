"""`pixels=min`: add pixels until the model is fooled, then take away as many as possible."""

import numpy as np

from pixelaudit.attacks.base import Search, Step
from pixelaudit.attacks.pixel.climb import Climb
from pixelaudit.core.edits import Edit, colour_at

_GROWTH = 0.12


def fewest_pixels(climb: Climb, give_up: bool) -> Search:
    pixels, found = 1, None
    while found is None:
        found = yield from climb.round(pixels)
        if climb.is_stuck:
            return "tried all"
        pixels = min(climb.task.positions, pixels + max(1, round(_GROWTH * pixels)))

    best, worth = yield from _prune(climb, found)
    while len(best) > 1:
        climb.shrink(best, worth)
        smaller = yield from _search_for(climb, len(best) - 1, give_up)
        if smaller is None:
            break
        best, worth = smaller, {}
    if not worth:
        yield from _prune(climb, best)
    return "pruned"


def _search_for(climb: Climb, pixels: int, give_up: bool) -> Step[Edit | None]:
    # Whatever is found must still be pruned within the budget.
    limit = min(climb.effort, climb.task.queries - 3 * pixels - 24)
    while climb.spent < limit and not (give_up and climb.patience.has_run_out(pixels)):
        found = yield from climb.round(pixels)
        if found is not None or climb.is_stuck:
            return found
    return None


def _prune(climb: Climb, edit: Edit) -> Step[tuple[Edit, dict[int, float]]]:
    """Drop pixels until each is needed. Also returns the margin that each is worth."""
    task, kept = climb.task, dict(edit)
    while len(kept) > 1:
        restores = [(position, colour_at(task.clean, position)) for position in kept]
        margins = task.goal.margin((yield from climb.ask(restores, kept)))
        spare = [
            restores[index] for index in np.argsort(margins, kind="stable") if margins[index] < 0
        ]
        if not spare:
            return kept, dict(zip(kept, margins.tolist(), strict=True))
        del kept[spare[0][0]]
        # Each could go alone. To see how many can go together, try blocks that grow and shrink.
        spare, block = spare[1:], 1
        while spare:
            leaving = dict(spare[:block])
            rest = {p: colour for p, colour in kept.items() if p not in leaving}
            if rest and task.goal.margin((yield from climb.ask(list(rest.items())[:1], rest))) < 0:
                kept, spare, block = rest, spare[block:], 2 * block
            elif block > 1:
                block //= 2
            else:
                break
    return kept, {}
