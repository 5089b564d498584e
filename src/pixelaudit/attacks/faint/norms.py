"""The geometry of L-inf and L2, within the range of pixels and on the grid of grey levels."""

import math
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from pixelaudit.attacks.faint.rows import Rows

if TYPE_CHECKING:
    from torch import Tensor

Radius: TypeAlias = "Tensor | float"
TINY = 1e-30
_HALVINGS = 6


def total(values: "Tensor") -> "Tensor":
    """Each row's sum. In two stages, threads share it out alike whatever the number of rows."""
    return values.flatten(2).sum(2).sum(1).view(-1, 1, 1, 1)


def in_range(change: "Tensor", rows: Rows) -> "Tensor":
    return change.clamp(rows.low, rows.high)


class Linf:
    def size(self, change: "Tensor") -> "Tensor":
        return change.abs().amax((1, 2, 3), keepdim=True)

    def steepest(self, gradient: "Tensor") -> "Tensor":
        """The change of size one that raises the loss most."""
        return gradient.sign()

    def project(self, change: "Tensor", radius: Radius, rows: Rows) -> "Tensor":
        return in_range(change.clamp(-radius, radius), rows)  # type: ignore[arg-type]

    def whole(self, change: "Tensor", rows: Rows, radius: float = math.inf) -> "Tensor":
        """The nearest change in whole grey levels."""
        return change.round()

    def random(self, radius: float, rows: Rows) -> "Tensor":
        shape = rows.low.shape[1:]
        return in_range((rows.draw(lambda rng: rng.random(shape, "f")) * 2 - 1) * radius, rows)


class L2:
    def size(self, change: "Tensor") -> "Tensor":
        return total(change.square()).sqrt()

    def steepest(self, gradient: "Tensor") -> "Tensor":
        # Scaled first: the squares of a faint gradient would underflow.
        scaled = gradient / LINF.size(gradient).clamp_min(TINY)
        return scaled / self.size(scaled).clamp_min(TINY)

    def project(self, change: "Tensor", radius: Radius, rows: Rows) -> "Tensor":
        # Clipping comes first, so that none of the radius is spent outside the range.
        change = in_range(change, rows)
        return change * (radius / self.size(change).clamp_min(TINY)).clamp_max(1)

    def whole(self, change: "Tensor", rows: Rows, radius: float = math.inf) -> "Tensor":
        """The change in whole grey levels that points most the same way, and is no longer.

        Plain rounding would lengthen a large change, and wipe out a faint one. This rounds
        a multiple of it, and bisects for the largest multiple that fits.
        """
        length = self.size(change).clamp_min(TINY)
        # The slack keeps a whole length whole. Past 2**23, float32 cannot count single levels.
        most = radius**2 * (1 if radius**2 < 2**23 else 1 - 1e-4)
        room = (length.square() * (1 + 2e-6)).floor().clamp_max(np.floor(most))
        reach = rows.high.where(change > 0, rows.low).abs()
        sizes = change.abs()

        def rounded(multiple: "Tensor") -> "Tensor":
            return (sizes * multiple).round_().clamp_max_(reach)

        # Rounding at most doubles a value, and takes at most a half from it.
        fits, too_long = (
            rows.each(0.5),
            1 + 0.51 * math.sqrt(sizes[0].numel()) / length.clamp_min(1),
        )
        for _ in range(_HALVINGS):
            middle = (fits * too_long).sqrt()
            is_short = total(rounded(middle).square_()) <= room
            fits, too_long = middle.where(is_short, fits), too_long.where(is_short, middle)
        # What is left goes to the values between the two, which are many if they tie.
        short, long = rounded(fits), rounded(too_long)
        extra = (long.square() - short.square()).flatten(1).cumsum(1).view_as(short)
        return long.where(extra <= room - total(short.square()), short) * change.sign()

    def random(self, radius: float, rows: Rows) -> "Tensor":
        shape = rows.low.shape[1:]
        direction = self.steepest(rows.draw(lambda rng: rng.standard_normal(shape, "f")))
        return in_range(direction * rows.draw(lambda rng: rng.random((1, 1, 1))) * radius, rows)


LINF, EUCLID = Linf(), L2()
NORMS: dict[str, Linf | L2] = {"linf": LINF, "l2": EUCLID}
