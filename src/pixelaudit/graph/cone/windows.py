"""Which cells of a feature map a pixel can reach.

Rows and columns are independent, so everything here is about one axis. Arrays are indexed by
the changed pixel's coordinate on that axis of the image.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pixelaudit.core.arrays import Flags, Ints
from pixelaudit.graph.layers import Footprint


@dataclass(frozen=True, eq=False)
class Window:
    """`size` cells from `origin` on, which hold all `reached` cells and may overhang the map."""

    reached: Flags  # (image coordinates, map length)
    origin: Ints
    size: int

    @classmethod
    def around(cls, reached: Flags) -> "Window":
        """The smallest window that holds what is reached and lies within the map."""
        length = reached.shape[1]
        first, end = reached.argmax(axis=1), length - reached[:, ::-1].argmax(axis=1)
        size = int(np.where(reached.any(axis=1), end - first, 1).max())
        return cls(reached, np.minimum(first, length - size), size)

    @classmethod
    def of_edit(cls, length: int, side: int) -> "Window":
        """`side` cells from each coordinate on, or else the last ones."""
        offsets = np.arange(length) - np.arange(length).clip(max=length - side)[:, None]
        return cls.around((offsets >= 0) & (offsets < side))

    @property
    def length(self) -> int:
        return int(self.reached.shape[1])

    @property
    def cells(self) -> Ints:
        """The map coordinate of each cell, as (image coordinates, size)."""
        return self.origin[:, None] + np.arange(self.size)

    @property
    def on_map(self) -> Flags:
        return (self.cells >= 0) & (self.cells < self.length)

    @property
    def is_reached(self) -> Flags:
        """For each cell, whether the pixel can change it."""
        inside = self.cells.clip(0, self.length - 1)
        return np.take_along_axis(self.reached, inside, axis=1) & self.on_map

    @property
    def is_whole(self) -> bool:
        return self.size == self.length and not self.origin.any()

    def whole(self) -> "Window":
        return Window(self.reached, np.zeros_like(self.origin), self.length)

    def matches(self, other: "Window") -> bool:
        return self.size == other.size and np.array_equal(self.origin, other.origin)

    def through(self, sources: Ints) -> "Window":
        """The window after a layer whose output i reads the inputs `sources[i]`."""
        valid = (sources >= 0) & (sources < self.length)
        taken = self.reached[:, np.where(valid, sources, 0)] & valid
        return Window.around(np.asarray(taken.any(axis=-1)))

    def after(self, step: Footprint, outputs: int) -> "Window":
        starts = np.arange(outputs) * step.stride - step.padding
        return self.through(starts[:, None] + np.arange(step.kernel) * step.dilation)

    def spread(self, step: Footprint, outputs: int) -> "Window":
        """Every output of a stride-1 layer that any cell of this window touches."""
        origin = self.origin + step.padding - step.extent + 1
        return Window(self.after(step, outputs).reached, origin, self.size + step.extent - 1)

    def inputs(self, step: Footprint) -> Ints:
        """The coordinates of the patch from which a layer computes this window."""
        span = (self.size - 1) * step.stride + step.extent
        return (self.origin * step.stride - step.padding)[:, None] + np.arange(span)


def union(windows: Sequence[Window]) -> Window:
    """One window for all. One of those given is reused if it serves, which saves a copy."""
    reached = np.logical_or.reduce([window.reached for window in windows])
    tight = Window.around(reached)
    coordinates = np.arange(tight.length)
    for window in windows:
        offsets = coordinates - window.origin[:, None]
        if window.size == tight.size and not (reached & (offsets // window.size != 0)).any():
            return Window(reached, window.origin, window.size)
    return tight
