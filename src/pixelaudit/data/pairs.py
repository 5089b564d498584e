"""Clean and perturbed images side by side, from folders or arrays, with floats kept as floats."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.errors import InputError, UnreadableError, as_input_error
from pixelaudit.core.spaces import PIXEL, SPACES, UNIT, Space
from pixelaudit.data.arrays import (
    as_batch,
    in_stated_range,
    notes_on_keys,
    open_npy,
    open_npz,
    pick_keys,
)
from pixelaudit.data.dataset import Numbers
from pixelaudit.data.depth import OPTIONS, Depth, Window, spread
from pixelaudit.data.folders import of_files
from pixelaudit.data.listing import list_images
from pixelaudit.data.wording import left_out_notes, some

Levels = Pixels | Floats  # (H, W, C) in RGB grey levels, which floats may leave or lie between
_SAMPLED = 32


@dataclass(frozen=True)
class Pairs:
    names: Sequence[str]
    read: Callable[[int], tuple[Levels, Levels]]
    space: Space = PIXEL  # the one that the floats came in
    dust: float = 2e-3  # grey levels that their rounding may add
    notes: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class _Side:
    source: str
    names: Sequence[str]
    read: Callable[[int], NDArray[Any]]
    array: NDArray[Any] | None = None
    is_folder: bool = False
    notes: Sequence[str] = ()

    @property
    def is_float(self) -> bool:
        return self.array is not None and self.array.dtype.kind == "f"


def open_pairs(
    clean: Any,
    perturbed: Any,
    space: Space | None = None,
    *,
    bits: int | None = None,
    window: Window | None = None,
) -> Pairs:
    """Folders pair by name, and anything else by position. `space` is that of float arrays.

    `bits` or `window` is the range of both sides, but for floats in a `space` or near 0..1.
    """
    depth = Depth.stated(bits, window)
    sides = (
        _scaled(_open(clean, "the clean array", depth), depth, space),
        _scaled(_open(perturbed, "the perturbed array", depth), depth, space),
    )
    _require_grey_levels(sides[0])
    order = _by_name(*sides) if all(side.is_folder for side in sides) else _by_position(*sides)
    own = _float_space(*sides, space)

    def read(index: int) -> tuple[Levels, Levels]:
        places = zip(sides, (index, order[index]), strict=True)
        (first, a), (second, b) = (_levels(side, place, own) for side, place in places)
        if a.shape[:2] != b.shape[:2]:
            sizes = [f"{image.shape[0]}x{image.shape[1]}" for image in (a, b)]
            raise InputError(
                f"{first} is {sizes[0]} and {second} is {sizes[1]}: "
                "give the clean images as the attack got them, after any resizing"
            )
        # A grey photograph is attacked in colour, and one set may hold both kinds.
        if a.shape != b.shape:
            return in_colour(a), in_colour(b)
        return a, b

    _require_one_space(read(0), sides[1], order[0])
    names = sides[1 if sides[1].is_folder and not sides[0].is_folder else 0].names
    is_half = any(side.array is not None and side.array.dtype == np.float16 for side in sides)
    notes = list(dict.fromkeys([*sides[0].notes, *sides[1].notes]))
    return Pairs(names, read, own, 0.13 if is_half else Pairs.dust, notes)


def _scaled(side: _Side, depth: Depth, space: Space | None) -> _Side:
    if side.array is None or depth.range is None:
        return side
    if side.is_float and (space or depth.would_blacken(_sample(side.array))):
        return side
    scaled = in_stated_range(side.array, depth, side.source)
    return replace(side, read=scaled.read, array=None, notes=[*side.notes, *scaled.notes])


def _require_grey_levels(clean: _Side) -> None:
    """Only the perturbed images may leave 0..255."""
    if clean.array is not None and not clean.is_float:
        sample = _sample(clean.array)
        if (low := int(sample.min())) < 0 or sample.max() > 255:
            raise InputError(
                f"{clean.source} runs from {low} to {sample.max()}, beyond 0..255: {OPTIONS}"
            )


def _sample(array: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(array[spread(len(array), _SAMPLED)])


def _require_one_space(first: tuple[Levels, Levels], perturbed: _Side, index: int) -> None:
    """Sets in different units would show faults that the attack does not have."""
    clean, changed = first

    def distance(levels: Levels) -> float:
        return float(np.sqrt(np.square(levels - clean.astype(float)).mean()))

    if not perturbed.is_float or not distance(changed) > 32:
        return
    # Any flat image comes as close as the clean one's own contrast.
    close = min(distance(changed) / 4, float(clean.std(axis=(0, 1)).mean()) / 2)
    values = perturbed.read(index)
    for space in SPACES.values():
        fits = len(space.zero) <= values.shape[2]
        if fits and distance(space.to_levels(values)) < close:
            raise InputError(
                f"{perturbed.source} is in the {space.name} space and the clean images are not: "
                "give both in one space, or the clean ones in 8 bits and the other with --space"
            )


def in_colour(image: Any) -> Levels:
    colour: Levels = image.repeat(3 // image.shape[2], axis=2)
    return colour


def _levels(side: _Side, index: int, space: Space) -> tuple[str, Levels]:
    name = side.names[index]
    name = f"{name if side.array is None else f'image {name}'} in {side.source}"
    try:
        image = side.read(index)
    except UnreadableError as error:
        raise InputError(f"{name} is {error}") from error
    if image.dtype == np.uint8:
        return name, image
    return name, (space if side.is_float else PIXEL).to_levels(image)


def _open(source: Any, label: str, depth: Depth) -> _Side:
    if not isinstance(source, str | os.PathLike):
        return _from_array(source, label)
    path = Path(source).expanduser()
    with as_input_error(f"cannot read {path}", OSError):
        if path.is_dir():
            listing = list_images(path)
            files = of_files(path, listing.images, depth)
            others = [f"{path.name}/{file}" for file in listing.others]
            notes = [*files.notes, *left_out_notes(others)]
            return _Side(str(path), files.names, files.read, is_folder=True, notes=notes)
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if path.suffix.lower() == ".npy":
            return _from_array(open_npy(path), str(path))
        if path.suffix.lower() == ".npz":
            with open_npz(path) as archive:
                side = _from_array(archive[pick_keys(path, archive.files)[0]], str(path))
                return replace(side, notes=notes_on_keys(path, archive.files))
        file = of_files(path.parent, [path.name], depth)
        return _Side(file.source, file.names, file.read, notes=file.notes)


def _from_array(images: Any, source: str) -> _Side:
    array = as_batch(images, source)
    return _Side(source, Numbers(len(array)), array.__getitem__, array)


def _by_position(clean: _Side, perturbed: _Side) -> Sequence[int]:
    if len(clean.names) != len(perturbed.names):
        raise InputError(
            f"{clean.source} holds {len(clean.names)} images and {perturbed.source} holds "
            f"{len(perturbed.names)}, so they do not pair up"
        )
    return range(len(clean.names))


def _by_name(clean: _Side, perturbed: _Side) -> list[int]:
    """A suffix may differ: JPEG photographs are saved as PNG once they are changed."""
    places = []
    for side in (clean, perturbed):
        stems = [str(PurePosixPath(name).with_suffix("")) for name in side.names]
        if len(set(stems)) < len(stems):
            [(twice, _)] = Counter(stems).most_common(1)
            both = [name for name, stem in zip(side.names, stems, strict=True) if stem == twice]
            raise InputError(f"{side.source} has {some(both)}, which pair with the same image")
        places.append({stem: index for index, stem in enumerate(stems)})
    problems = []
    for side, own, other in zip((clean, perturbed), places, places[::-1], strict=True):
        if alone := [side.names[index] for stem, index in own.items() if stem not in other]:
            problems.append(f"only {side.source} has {some(alone)}")
    if problems:
        raise InputError(f"the images do not pair up by name: {'; '.join(problems)}")
    return [places[1][stem] for stem in places[0]]


def _float_space(clean: _Side, perturbed: _Side, stated: Space | None) -> Space:
    """The clean floats show their space. The perturbed ones may be far outside it."""
    side = clean if clean.is_float else perturbed
    if side.array is None or not side.is_float:
        return stated or PIXEL
    sample = _sample(side.array)
    low, high = float(np.fmin.reduce(sample, None)), float(np.fmax.reduce(sample, None))
    slack = 0.5 if side is clean else 64  # grey levels

    def fits(space: Space) -> bool:
        levels = space.to_levels(sample)
        return not ((levels < -slack) | (levels > 255 + slack)).any()

    if stated and side is perturbed:
        return stated
    # Floats within 0..1 would also fit into 0..255, as a black image.
    is_tiny = 0 < max(high, -low) <= 3
    for space in [stated] if stated else [UNIT, PIXEL]:
        if fits(space) and not (is_tiny and max(space.unit) == 1):
            return space
    problem = f"is not the {stated.name} space" if stated else "is neither 0..1 nor 0..255"
    raise InputError(
        f"{side.source} runs from {low:.4g} to {high:.4g}, which {problem}: "
        f"say which it is with --space ({', '.join(SPACES)}), --mean and --std, --bits or --window"
    )
