"""What the declared shape of a model's input says about its images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pixelaudit.core.errors import InputError
from pixelaudit.core.framing import Framing, parse_size
from pixelaudit.models.request import Layout, Wanted

_CHANNELS = (1, 3)


@dataclass(frozen=True)
class Signature:
    framing: Framing
    layout: Layout
    batch: int | None  # if it is fixed
    form: str = "images"  # or "one" without a batch axis, "grey" without channels, or "flat"

    def shape_for(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The declared form of a four-dimensional batch in this layout."""
        count, *rest = shape
        sides = rest[1:] if self.layout == "nchw" else rest[:2]
        forms = {"images": shape, "one": rest, "grey": (count, *sides), "flat": (count, -1)}
        return tuple(forms[self.form])


def read_signature(name: str, declared: Sequence[Any], wanted: Wanted) -> Signature:
    """Any entry but a positive integer is a free dimension."""
    dims = [size if isinstance(size, int) and size > 0 else None for size in declared]
    shown = f"{name} takes shape ({', '.join(str(size or '?') for size in dims)})"
    stated, form = wanted.framing, "images"
    if len(dims) == 2:
        if not (wanted.layout or stated.channels == 1):
            raise InputError(f"{shown}, a flat row: give --size, and --channels 1 or --layout")
        return Signature(stated, wanted.layout or "nhwc", dims[0], "flat")
    if len(dims) == 3 and (dims[0] == 3 or dims[2] in _CHANNELS):
        dims, form = [1, *dims], "one"
    elif len(dims) == 3:
        dims, form, wanted = [*dims, 1], "grey", replace(wanted, layout="nhwc")
    if len(dims) != 4:
        raise InputError(f"{shown}, which is not a batch of images")

    places: dict[Layout, int] = {"nchw": 1, "nhwc": 3}
    fitting = [layout for layout, axis in places.items() if dims[axis] in _CHANNELS]
    fitting = fitting or [layout for layout, axis in places.items() if dims[axis] is None]
    if not fitting:
        raise InputError(f"{shown}, and only images with 1 or 3 channels can be audited")
    if wanted.layout and wanted.layout not in fitting:
        raise InputError(f"{shown}, which is not {wanted.layout}")
    if not wanted.layout and len(fitting) > 1:
        raise InputError(f"{shown}: say where its channels are, with --layout nchw or nhwc")
    layout = wanted.layout or fitting[0]
    channels = dims.pop(places[layout])
    size = parse_size(dims[1:]) if all(dims[1:]) else None
    for option, own, given in (
        ("size", size, stated.size),
        ("channels", channels, stated.channels),
    ):
        if own and given and own != given:
            raise InputError(f"{shown}, which does not fit --{option}")
    framing = replace(stated, size=size or stated.size, channels=channels or stated.channels)
    return Signature(framing, layout, dims[0], form)
