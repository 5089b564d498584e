"""The shape of image that a model takes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pixelaudit.core.errors import InputError

MAX_SIDE = 4096
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]


@dataclass(frozen=True)
class Framing:
    """How any image becomes the model's input. Unknown parts are taken from the data."""

    size: tuple[int, int] | None = None  # height, width
    channels: int | None = None
    mode: Literal["squash", "center", "border"] = "squash"
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    # A library's own way from a PIL image to uint8 (H, W, C), in place of the three above.
    resizer: Callable[[Any], Any] | None = field(default=None, repr=False)
    # The shorter side, or both, before a centre crop. It takes the place of `mode` and its crop.
    resize: int | tuple[int, int] | None = field(default=None, repr=False)
    # If not, an image of the model's size is taken to be its input already, and keeps its pixels.
    always_resizes: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        """Runs store this, and compare it when they resume."""
        return repr(self) + ("" if self.resize is None else f" from {self.resize}")

    def in_words(self) -> str:
        if self.resizer is not None:
            return "resized by the model's own preprocessing"
        sides = self.resize or tuple(int(side / self.crop_fraction) for side in self.size or ())
        length = sides if isinstance(sides, int) else "x".join(map(str, sides))
        if isinstance(sides, int):
            length = f"a shorter side of {length}"
        elif self.resize is None and self.mode != "squash":
            length = f"{'cover' if self.mode == 'center' else 'fit within'} {length}"
        elif sides == self.size:
            return f"resized without a crop ({self.interpolation})"
        return f"cropped from the centre after resizing to {length} ({self.interpolation})"

    @property
    def for_inputs(self) -> "Framing":
        """For images that may have been framed before."""
        return replace(self, always_resizes=False)

    @property
    def for_files(self) -> "Framing":
        """As a service does it, to which a file of the model's size is one like any other."""
        return replace(self, always_resizes=True)


def parse_resize(resize: Any) -> int | tuple[int, int]:
    """One number is the shorter side, as in torchvision's `Resize`."""
    sides = parse_size(resize, "resize")
    is_one = (
        len(resize) == 1 if isinstance(resize, tuple | list) else str(resize).strip().isdecimal()
    )
    return sides[0] if is_one else sides


def parse_size(size: Any, name: str = "size") -> tuple[int, int]:
    """Accepts 32, (32, 48) and "32x48", height first."""
    parts = (
        size
        if isinstance(size, tuple | list)
        else re.split("[x\N{MULTIPLICATION SIGN},]", str(size).lower())
    )
    sides = [str(part).strip() for part in parts]
    if len(sides) > 2 or not sides or not all(side.isdecimal() and int(side) for side in sides):
        raise InputError(f"{name} must be a height and a width, such as 32x32, not {size!r}")
    if max(map(int, sides)) > MAX_SIDE:
        raise InputError(f"{name} {size!r} is past the limit of {MAX_SIDE} pixels a side")
    return int(sides[0]), int(sides[-1])
