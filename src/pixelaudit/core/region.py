"""The rectangle of the model's input that an attack may change."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pixelaudit.core.errors import InputError


class Region(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @classmethod
    def parse(cls, given: str | Sequence[int]) -> "Region":
        text = given if isinstance(given, str) else ",".join(map(str, given))
        parts = re.split(r"[\s,]+", text.strip("()[] "))
        if len(parts) != 4 or not all(map(str.isdecimal, parts)) or 0 in map(int, parts[2:]):
            raise InputError(
                f"a region is its top row, left column, height and width in pixels, as in "
                f"8,8,16,16, not {text!r:.60}"
            )
        return cls(*map(int, parts))

    @property
    def rows(self) -> slice:
        return slice(self.top, self.top + self.height)

    @property
    def columns(self) -> slice:
        return slice(self.left, self.left + self.width)

    def shape_in(self, shape: Sequence[int]) -> tuple[int, int, int]:
        height, width, channels = shape
        if self.rows.stop > height or self.columns.stop > width:
            raise InputError(
                f"the region of {self} is not within the model's {height}x{width} input"
            )
        return self.height, self.width, channels

    def __str__(self) -> str:
        return (
            f"rows {self.top} to {self.rows.stop - 1} and columns {self.left} to "
            f"{self.columns.stop - 1}"
        )
