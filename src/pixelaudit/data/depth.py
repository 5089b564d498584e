"""Which stored values are black and white: as stated by the user, the file, or the whole set."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Floats, Pixels, to_bytes
from pixelaudit.core.errors import InputError

OPTIONS = "give its depth (--bits) or the values of black and white (--window LOW,HIGH)"
_WHITE_16, _WHITE_14, _NARROW_BAND = 2**16 - 1, 2**14 - 1, 2**13
_GLANCED_AT, _DECODED = 256, 32

Window = str | Sequence[float]


@dataclass(frozen=True)
class Samples:
    """An upright image, in the numbers that its source stores."""

    values: NDArray[Any]  # (H, W, 1 or 3)
    white: int | None = None  # if the file states a depth below that of its container
    is_white_zero: bool = False
    opacity: Floats | None = None  # (H, W, 1), in 0..1
    shown: Pixels | None = None  # through the file's own window, if it has one

    @property
    def is_deep(self) -> bool:
        return bool(self.values.dtype != np.uint8)


class _Extent(NamedTuple):
    """What one deep image shows of its set's depth."""

    dtype: np.dtype[Any]
    white: int | None
    low: float
    high: float
    is_bright: bool  # beyond what 14 bits hold
    is_widened: bool  # from 8 bits to 16


@dataclass(frozen=True)
class Depth:
    bits: int | None = None
    window: tuple[float, float] | None = None
    fills_16_bits: bool = False  # as a sample of the set has shown

    @classmethod
    def stated(cls, bits: int | None, window: Window | None) -> "Depth":
        if bits is not None and window is not None:
            raise InputError("give --bits or --window, not both")
        if bits is None:
            return cls(window=None if window is None else _parse_window(window))
        if isinstance(bits, bool) or not isinstance(bits, Integral) or not 1 <= bits <= 32:
            raise InputError(f"bits must be a whole number from 1 to 32, not {bits!r}")
        return cls(bits=int(bits))

    @property
    def range(self) -> tuple[float, float] | None:
        return self.window if self.bits is None else (0, 2**self.bits - 1)

    @property
    def as_text(self) -> dict[str, str]:
        if self.window is not None:
            return {"window": ",".join(f"{end:.15g}" for end in self.window)}
        return {} if self.bits is None else {"bits": str(self.bits)}

    def settled(
        self,
        source: str,
        count: int,
        deep_samples: Callable[[int], Samples | None],
        glance: Iterable[int] | None = None,
    ) -> tuple["Depth", list[str]]:
        """The depth of a set and its notes, from a bounded sample of the images.

        `deep_samples` gives None for an 8-bit or unreadable image. If it does so for all of
        `glance`, no others are read.
        """
        glance = spread(count, _GLANCED_AT) if glance is None else glance
        first = next((index for index in glance if deep_samples(index)), None)
        places = [] if first is None else sorted({first, *spread(count, _DECODED)})
        found = filter(None, map(deep_samples, places))
        if self.range is not None:
            return self, [self._checked_note(source, found)]
        measured = [None if one.shown is not None else _extent(one) for one in found]
        extents = list(filter(None, measured))
        notes = [
            f"Files that state a white of {white:,} were scaled from 0..{white:,} to 8 bits."
            for white in sorted({extent.white for extent in extents if extent.white})
        ]
        if None in measured:
            notes.append("DICOM files that state a window were read through it.")
        if not (unstated := [extent for extent in extents if not extent.white]):
            return self, notes
        _require_16_bits(source, unstated)
        notes.append("The 16-bit images were scaled from 0..65,535 to 8 bits.")
        return replace(self, fills_16_bits=any(extent.high for extent in unstated)), notes

    def pixels(self, samples: Samples, name: str) -> Pixels:
        if samples.shown is not None and self.range is None:
            return samples.shown
        if not samples.is_deep and not self._suits_8_bits:
            return samples.values
        low, high = self._range_of(samples, name)
        shares = ((samples.values.astype(np.float64) - low) / (high - low)).clip(0, 1)
        if samples.is_white_zero:
            shares = 1 - shares
        if samples.opacity is not None:
            shares = 1 - (1 - shares) * samples.opacity
        return np.ascontiguousarray(to_bytes(shares * 255))

    def would_blacken(self, values: NDArray[Any]) -> bool:
        """Whether these are floats near 0..1, and the stated range is one of grey levels."""
        is_wide = self.range is not None and self.range[1] >= 255
        return is_wide and values.dtype.kind in "bf" and bool(np.abs(values).max() <= 3)

    @property
    def _suits_8_bits(self) -> bool:
        return self.range is not None and self.range[0] >= 0 and self.range[1] <= 255

    def _range_of(self, samples: Samples, name: str) -> tuple[float, float]:
        if self.range is not None:
            self._require_within(samples.values, name)
            return self.range
        if samples.white:
            return 0, samples.white
        if not self.fills_16_bits or samples.values.dtype != np.uint16:
            _require_16_bits(name, [_extent(samples)])
        return 0, _WHITE_16

    def _require_within(self, values: NDArray[Any], name: str) -> None:
        low, high = float(values.min()), float(values.max())
        if math.isnan(low):
            raise InputError(f"{name} holds NaN, which is not a pixel value")
        if self.bits is not None and (low < 0 or high > 2**self.bits - 1):
            raise InputError(
                f"{name} has values from {low:g} to {high:g}, which {self.bits} bits cannot hold: "
                "give its true depth (--bits), or clip it (--window LOW,HIGH)"
            )

    def _checked_note(self, source: str, found: Iterable[Samples]) -> str:
        assert self.range is not None
        low, high = self.range
        are_black = []
        for samples in found:
            self._require_within(samples.values, source)
            if samples.values.any():
                are_black.append(self.would_blacken(samples.values))
        if are_black and all(are_black):
            raise InputError(
                f"{source} holds floats that {low:g}..{high:g} would make black: "
                "leave out --bits, or give their own range (--window 0,1)"
            )
        images = "Images" if self._suits_8_bits else "Images of more than 8 bits"
        if self.bits is not None:
            return f"{images} were read as {self.bits}-bit, with 0 as black and {high:,} as white."
        return f"{images} were clipped to the window {low:g}..{high:g}, and scaled to 8 bits."


UNSTATED = Depth()


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices from all over a set, in order. Even steps could follow its classes."""
    return sorted(np.random.default_rng(0).choice(count, min(count, most), replace=False).tolist())


def _parse_window(window: Window) -> tuple[float, float]:
    problem = f"window must be two numbers, the lower first, such as 0,4095, not {window!r}"
    try:
        low, high = map(float, window.split(",") if isinstance(window, str) else window)
    except (TypeError, ValueError) as error:
        raise InputError(problem) from error
    if not -math.inf < low < high < math.inf:
        raise InputError(problem)
    return low, high


def _extent(samples: Samples) -> _Extent:
    values = samples.values
    if values.dtype != np.uint16:
        low, high = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
        return _Extent(values.dtype, samples.white, low, high, False, False)
    # A few hot pixels say nothing about the rest.
    low, high = np.quantile(values, [0, 0.995], method="lower").tolist()
    is_bright = high > _WHITE_14 and not (samples.is_white_zero and low >= _WHITE_16 - _WHITE_14)
    is_widened = not (values % 257).any()
    return _Extent(values.dtype, samples.white, low, high or values.max(), is_bright, is_widened)


def _require_16_bits(source: str, extents: Sequence[_Extent]) -> None:
    if others := [extent for extent in extents if extent.dtype != np.uint16]:
        kind = f"{others[0].dtype} pixels"
        raise InputError(f"{source} has {kind} {_span(others)}, with no fixed range: {OPTIONS}")
    shown = [extent for extent in extents if extent.high]  # black is black at any depth
    if all(extent.is_widened for extent in shown):
        return
    dark = [extent for extent in shown if not extent.is_bright and not extent.is_widened]
    band = max(extent.high for extent in shown) - min(extent.low for extent in shown)
    is_mostly_dark = len(dark) > 2 / 3 * len(shown)
    if is_mostly_dark or 0 < band < _NARROW_BAND:
        raise InputError(
            f"{source} has 16-bit pixels {_span(dark if is_mostly_dark else shown)}, "
            f"a small part of 0..65535: {OPTIONS}"
        )


def _span(extents: Sequence[_Extent]) -> str:
    low, high = min(extent.low for extent in extents), max(extent.high for extent in extents)
    return f"from {low:g} to about {high:g}"
