"""A stage in front of the model: a defence, saving a file, or resizing it."""

from collections.abc import Callable
from typing import Protocol

from pixelaudit.core.arrays import Floats, Pixels


class Filter(Protocol):
    """The real step on 8-bit images on the way in, and an approximation on the way back (BPDA)."""

    def __call__(self, images: Pixels) -> Pixels:
        """Filters a batch (N, H, W, C), each image for itself."""
        ...

    @property
    def reach(self) -> int | None:
        """How many pixels away a changed pixel can alter its output, if that is bounded."""
        return None

    @property
    def block(self) -> int:
        """A part of an image is filtered like the whole if it is cut at multiples of this."""
        return 1

    @property
    def backward(self) -> Callable[[Floats], Floats] | None:
        """From gradients for its output to those for its input. None passes them straight."""
        return None

    @property
    def hides_below(self) -> float | None:
        """The isolation up to which it leaves a changed pixel alone, if it goes by that."""
        return None
