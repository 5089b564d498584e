"""The Square attack (Andriushchenko et al.): L-inf from scores alone."""

import math
from bisect import bisect_left
from typing import ClassVar, Literal

from pixelaudit.attacks.faint.base import BoundedAttack
from pixelaudit.attacks.faint.norms import in_range
from pixelaudit.attacks.faint.rows import Look, Looks, Rows

_FIRST_AREA = 0.8
# The squares' area halves after each of these shares of the queries.
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)


class Square(BoundedAttack):
    """Starts from stripes, and keeps each random square of one colour that lowers the loss."""

    name: ClassVar[str] = "square"
    needs_gradients: ClassVar[bool] = False

    norm: Literal["linf"] = "linf"

    def descend(self, rows: Rows) -> Looks:
        height, width, channels = shape = rows.low.shape[1:]
        queries, soft = self.query_cap(shape), self.target is not None
        stripes = rows.draw(lambda rng: rng.choice([-1, 1], (1, width, channels)))
        rows.change = in_range(stripes * self.radius, rows)
        yield Look(rows.change, gradient=False, soft=soft)
        rows.lowest = rows.loss
        down = rows.low.new_tensor(range(height)).view(-1, 1, 1)
        across = rows.low.new_tensor(range(width)).view(-1, 1)
        for query in range(1, queries):
            area = _FIRST_AREA / 2 ** bisect_left(_HALVINGS, query / queries) * height * width
            side = min(max(round(math.sqrt(area)), 1), height, width)
            drawn = rows.draw(lambda rng: rng.random((1, 1, 2 + channels)))
            top = (drawn[..., :1] * (height - side + 1)).floor()
            left = (drawn[..., 1:2] * (width - side + 1)).floor()
            inside = ((down >= top) & (down < top + side)) & (
                (across >= left) & (across < left + side)
            )
            colour = (drawn[..., 2:] * 2).floor().clamp_max(1) * 2 - 1
            rows.tried = in_range(colour * self.radius, rows).where(inside, rows.change)
            yield Look(rows.tried, gradient=False, soft=soft)
            rows.change = rows.tried.where(rows.loss < rows.lowest, rows.change)
            rows.lowest = rows.lowest.minimum(rows.loss)
