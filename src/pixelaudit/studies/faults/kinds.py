"""The kinds of fault, and the ways in which one can fall on an image."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from pixelaudit.core.arrays import Ints, Pixels, corner_colours
from pixelaudit.core.errors import InputError
from pixelaudit.core.settings import Settings, read_settings

Shape = tuple[int, ...]  # height, width, channels
Amount = Annotated[int, Field(ge=1, le=10_000)] | None

USUAL = ("hot:pixels=1", "dead:pixels=1", "stuck:pixels=1", "dead:rows=1", "dead:columns=1")
_UNITS = ("pixels", "rows", "columns")


class Placements(NamedTuple):
    """A site is a pixel, a row or a column, by its number."""

    sites: Ints  # (trials, amount)
    colours: Pixels  # (trials, amount, C)


class Fault(Settings):
    """Some distinct sites, each of one colour, `on` the model's input or the original image."""

    pixels: Amount = None
    rows: Amount = None
    columns: Amount = None
    on: Literal["input", "original"] = "input"

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if sum(getattr(self, unit) is not None for unit in _UNITS) > 1:
            raise ValueError("a fault has pixels, rows or columns, so give only one of them")
        return self

    @classmethod
    def option_names(cls) -> list[str]:
        return [*_UNITS, "on"]

    def _spelt_out(self) -> dict[str, Any]:
        return {self.unit: self.amount}

    @property
    def unit(self) -> str:
        return "rows" if self.rows else "columns" if self.columns else "pixels"

    @property
    def amount(self) -> int:
        return self.rows or self.columns or self.pixels or 1

    @property
    def suits_the_cone(self) -> bool:
        return (self.unit, self.amount, self.on) == ("pixels", 1, "input")

    def palette(self, channels: int) -> Pixels:
        """The colours that a site may take, all equally likely."""
        raise NotImplementedError

    def site_grid(self, shape: Shape) -> tuple[int, int]:
        return 1 if self.columns else shape[0], 1 if self.rows else shape[1]

    def check_fits(self, shape: Shape) -> None:
        if self.amount > math.prod(self.site_grid(shape)):
            raise InputError(f"{self} has more {self.unit} than a {shape[0]}x{shape[1]} image")

    def count_placements(self, shape: Shape) -> float:
        """Those of several sites are never listed, so they count as endless."""
        single = math.prod(self.site_grid(shape)) * len(self.palette(shape[2]))
        return single if self.amount == 1 else math.inf

    def placements(
        self, shape: Shape, trials: int, at_once: int, rng: np.random.Generator
    ) -> Iterator[Placements]:
        """Each placement once, if there are just `trials` of them; otherwise random ones."""
        palette, sites = self.palette(shape[2]), math.prod(self.site_grid(shape))
        for start in range(0, trials, at_once):
            turns = np.arange(start, min(start + at_once, trials))
            if trials == self.count_placements(shape):
                chosen, colours = np.divmod(turns[:, None], len(palette))
            else:
                chosen = np.stack([rng.choice(sites, self.amount, replace=False) for _ in turns])
                colours = rng.integers(len(palette), size=chosen.shape)
            yield Placements(chosen, palette[colours])

    def pixels_of(self, placements: Placements, shape: Shape) -> tuple[Ints, Pixels]:
        """Positions (trials, pixels), each `row * width + column`, and their colours."""
        sites, (height, width, _) = placements.sites[..., None], shape
        if self.rows:
            sites = sites * width + np.arange(width)
        elif self.columns:
            sites = sites + width * np.arange(height)
        return sites.reshape(len(sites), -1), placements.colours.repeat(sites.shape[2], axis=1)


class Hot(Fault):
    name: ClassVar[str] = "hot"

    def palette(self, channels: int) -> Pixels:
        return np.full((1, channels), 255, np.uint8)


class Dead(Fault):
    name: ClassVar[str] = "dead"

    def palette(self, channels: int) -> Pixels:
        return np.zeros((1, channels), np.uint8)


class Stuck(Fault):
    """Each channel is stuck on or off."""

    name: ClassVar[str] = "stuck"

    def palette(self, channels: int) -> Pixels:
        return corner_colours(channels)


def parse_faults(given: str | Sequence[str]) -> list[Fault]:
    """`hot:pixels=1,5` gives two."""
    kinds: dict[str, type[Fault]] = {"hot": Hot, "dead": Dead, "stuck": Stuck}
    texts = given if isinstance(given, list | tuple) else [given]
    if not texts:
        raise InputError("no fault was given")
    faults = (fault for text in texts for fault in read_settings(text, kinds, "fault", _UNITS))
    return list({str(fault): fault for fault in faults}.values())
