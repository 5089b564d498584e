"""The shape of image that a model takes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from pixelaudit.core.errors import InputError

MAX_SIDE = 4096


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


def parse_size(size: Any) -> tuple[int, int]:
    """Accepts 32, (32, 48) and "32x48", height first."""
    parts = (
        size
        if isinstance(size, tuple | list)
        else re.split("[x\N{MULTIPLICATION SIGN},]", str(size).lower())
    )
    sides = [str(part).strip() for part in parts]
    if len(sides) > 2 or not sides or not all(side.isdecimal() and int(side) for side in sides):
        raise InputError(f"size must be a height and a width, such as 32x32, not {size!r}")
    if max(map(int, sides)) > MAX_SIDE:
        raise InputError(f"size {size!r} is past the limit of {MAX_SIDE} pixels a side")
    return int(sides[0]), int(sides[-1])
