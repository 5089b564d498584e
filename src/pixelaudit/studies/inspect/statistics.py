"""What a perturbation did to the pixels: measured for each pair, and gathered over a set."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from pixelaudit.core.arrays import Floats, Ints, channel_extremes, to_bytes
from pixelaudit.core.likeness import ssim
from pixelaudit.core.spaces import Space
from pixelaudit.data.pairs import Levels

Found = TypeVar("Found")
SIDES = ("clean", "perturbed")


def in_parallel(measure: Callable[[int], Found], count: int) -> Iterator[Found]:
    """In order, and a few at a time. NumPy and SciPy let go of the interpreter's lock."""
    workers = min(os.cpu_count() or 1, 8)
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, count, 16 * workers):
            yield from pool.map(measure, range(start, min(start + 16 * workers, count)))


def _tally(image: Ints, kinds: int) -> Ints:
    return np.stack(
        [np.bincount(plane.ravel(), minlength=kinds) for plane in np.moveaxis(image, -1, 0)]
    )


class ImagePair:
    """A clean image, the perturbed one and the perturbation, in grey levels."""

    def __init__(self, clean: Levels, perturbed: Levels, dust: float) -> None:
        """A move of `dust` or less is the rounding of the floats that the images came in."""
        self.clean, self.perturbed, self.dust = clean, perturbed, dust
        self.delta = np.subtract(perturbed, clean, dtype=np.float32)
        up, down = self.delta > dust, self.delta < -dust
        moved = up | down
        self.values_moved = int(np.count_nonzero(moved))
        self.pixels = int(np.count_nonzero(np.logical_or.reduce([*np.moveaxis(moved, -1, 0)])))
        self.linf = float(max(self.delta.max(), -self.delta.min())) if self.pixels else 0.0
        squares = np.einsum("ijk,ijk->i", self.delta, self.delta).sum(dtype=float)
        self.l2 = math.sqrt(squares) if self.pixels else 0.0
        kinds = to_bytes(clean).astype(np.int16) * 3 + 1 + up - down
        # For each channel and clean level: how many values went down, stayed, and went up.
        self.directions = _tally(kinds, 3 * 256).reshape(-1, 256, 3)


@dataclass
class PixelStatistics:
    """Sizes are in the units of `space`. Channels are in RGB order, whatever the space's own."""

    space: Space
    names: list[str] = field(default_factory=list)
    # A value for each image.
    pixels: list[int] = field(default_factory=list)
    l2: list[float] = field(default_factory=list)
    linf: list[float] = field(default_factory=list)
    psnr: list[float] = field(default_factory=list)  # infinite for an unchanged image
    ssim: list[float | None] = field(default_factory=list)
    zeros: list[list[int]] = field(default_factory=list)  # clean, perturbed
    extremes: list[Floats] = field(default_factory=list)  # in grey levels: (side, min or max, C)
    # Totals over the set, by grey level.
    histograms: Ints = field(default_factory=lambda: np.zeros((2, 1, 256), int))  # (side, C, level)
    directions: Ints = field(default_factory=lambda: np.zeros((1, 256, 3), int))

    @classmethod
    def of(cls, name: str, pair: ImagePair, space: Space) -> "PixelStatistics":
        images = pair.clean, pair.perturbed
        _, unit = space.constants(pair.clean.shape[2])
        linf, l2 = pair.linf / unit[0], pair.l2 / unit[0]
        if pair.pixels and len(set(space.unit)) > 1:
            scaled = pair.delta / unit
            linf, l2 = np.abs(scaled).max(), np.linalg.norm(scaled)
        rms = pair.l2 / math.sqrt(pair.delta.size)
        return cls(
            space,
            [name],
            [pair.pixels],
            [float(l2)],
            [float(linf)],
            [20 * math.log10(255 / rms) if rms else math.inf],
            [ssim(*images)],
            [[space.zeros(image) for image in images]],
            [np.array([channel_extremes(image) for image in images])],
            np.stack([pair.directions.sum(axis=2), _tally(to_bytes(pair.perturbed), 256)]),
            pair.directions,
        )

    def add(self, other: "PixelStatistics") -> None:
        """Among colour images, a grey one counts in all three channels."""
        for name, values in vars(other).items():
            if isinstance(values, list):
                getattr(self, name).extend(values)
        self.histograms = self.histograms + other.histograms
        self.directions = self.directions + other.directions

    @property
    def channels(self) -> list[str]:
        return ["grey"] if len(self.directions) == 1 else ["red", "green", "blue"]

    def extreme_levels(self) -> Floats:
        """(image, side, min or max, C)."""
        return np.array([np.broadcast_to(e, (2, 2, len(self.channels))) for e in self.extremes])

    def as_dict(self) -> dict[str, Any]:
        count = len(self.channels)
        down, same, up = self.directions.sum(axis=(0, 1)).tolist()
        return {
            "images": len(self.names),
            "space": self.space.name,
            "channels": self.channels,
            "limits": self.space.limits(count).tolist(),
            "largest_linf": self.space.largest_linf(count),
            "largest_linf_if_clipped_to_0_1": self.space.largest_linf_if_clipped(count),
            **{side: self._side(index) for index, side in enumerate(SIDES)},
            "direction": {"down": down, "same": same, "up": up},
            "direction_by_clean_level": self.directions.sum(axis=0).tolist(),
            "l0": _spread(self.pixels),
            **{name: _spread(getattr(self, name)) for name in ("l2", "linf", "psnr", "ssim")},
        }

    def _side(self, side: int) -> dict[str, Any]:
        low, high = self.space.from_levels(self.extreme_levels()[:, side]).swapaxes(0, 1)
        black, white = self.space.limits(len(self.channels))
        counts = self.histograms[side]
        return {
            "min": low.min(axis=0).tolist(),
            "max": high.max(axis=0).tolist(),
            "mean_min": low.mean(axis=0).tolist(),
            "mean_max": high.mean(axis=0).tolist(),
            "mean_gap_to_black": (low - black).mean(axis=0).tolist(),
            "mean_gap_to_white": (white - high).mean(axis=0).tolist(),
            "zeros": _spread([pair[side] for pair in self.zeros]),
            "black_values": int(counts[:, 0].sum()),
            "white_values": int(counts[:, -1].sum()),
            "histogram": counts.tolist(),
        }


def _spread(values: Any) -> dict[str, float | None]:
    """Over the images for which it is a finite number."""
    known = np.array([value for value in values if value is not None and math.isfinite(value)])
    figures: dict[str, Any] = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max}
    return {name: float(figure(known)) if len(known) else None for name, figure in figures.items()}
