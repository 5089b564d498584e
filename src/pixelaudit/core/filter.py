"""What the rest of the program knows of a defence."""

from collections.abc import Callable
from typing import Protocol

from pixelaudit.core.arrays import Floats, Pixels


class Filter(Protocol):
    def __call__(self, images: Pixels) -> Pixels:
        """Filters a batch (N, H, W, C), each image for itself."""
        ...

    @property
    def reach(self) -> int | None:
        """How many pixels away a changed pixel can alter its output, if that is bounded."""
        ...

    @property
    def block(self) -> int:
        """A part of an image is filtered like the whole if it is cut at multiples of this."""
        ...

    @property
    def backward(self) -> Callable[[Floats], Floats] | None:
        """From gradients for its output to those for its input. None passes them straight."""
        ...

    @property
    def hides_below(self) -> float | None:
        """The isolation up to which it leaves a changed pixel alone, if it goes by that."""
        ...
