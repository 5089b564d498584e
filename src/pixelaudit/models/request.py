"""What an adapter is asked for, and what it hands back."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, require_choice, require_whole
from pixelaudit.core.framing import Framing, Interpolation, parse_resize, parse_size
from pixelaudit.core.rule import Rule
from pixelaudit.models.class_lists import read_classes
from pixelaudit.models.preprocessing import preset
from pixelaudit.models.rules import stated_rule
from pixelaudit.models.scores import OutputKind

Layout = Literal["nchw", "nhwc"]


@dataclass(frozen=True)
class Wanted:
    """The options of `load_model`."""

    size: int | str | tuple[int, int] | None = None
    channels: int | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    scale: float | None = None
    bgr: bool = False
    preset: str | None = None
    layout: Layout | None = None
    weights: str | os.PathLike[str] | None = None
    classes: Sequence[str] | int | os.PathLike[str] | None = None
    output: OutputKind | Literal["multi-label"] | None = None
    output_name: str | int | None = None
    device: str = "auto"
    trust: bool = False
    timeout: float = 30  # seconds for each request
    retries: int = 8
    rate_limit: float | None = None  # requests a second
    max_batch: int = 32
    resize: int | str | tuple[int, int] | None = None
    interpolation: Interpolation | None = None
    threshold: float | Sequence[float] | None = None
    top_k: int = 1

    def __post_init__(self) -> None:
        if self.channels not in (None, 1, 3):
            raise InputError(f"channels must be 1 or 3, not {self.channels!r}")
        if self.output is not None:
            require_choice("output", self.output, Literal[OutputKind, "multi-label"])
        stated_rule(self.threshold, self.top_k, self.output)
        if self.layout is not None:
            require_choice("layout", self.layout, Layout)
        if self.resize is not None:
            parse_resize(self.resize)
        if self.interpolation is not None:
            require_choice("interpolation", self.interpolation, Interpolation)
        if isinstance(self.classes, Integral):
            require_whole("classes", self.classes, least=2)
        require_whole("retries", self.retries, least=0)
        require_whole("max batch", self.max_batch)
        if not (self.timeout > 0 and (self.rate_limit is None or self.rate_limit > 0)):
            raise InputError("the time-out and the rate limit must be above zero")

    @property
    def rule(self) -> Rule:
        return stated_rule(self.threshold, self.top_k, self.output)

    @property
    def framing(self) -> Framing:
        return Framing(None if self.size is None else parse_size(self.size), self.channels)

    def with_geometry(self, own: Framing, name: str) -> Framing:
        """A model's framing, with the `resize` and `interpolation` that were given."""
        framing = replace(own, interpolation=self.interpolation or own.interpolation)
        if self.resize is None:
            if self.interpolation and own.resizer:
                raise InputError(
                    f"{name} does its own resizing: with interpolation, give resize too"
                )
            return framing
        resize = parse_resize(self.resize)
        if own.size is None:
            raise InputError("resize comes before a centre crop: give the crop's size with --size")
        least = (resize, resize) if isinstance(resize, int) else resize
        if least[0] < own.size[0] or least[1] < own.size[1]:
            raise InputError(
                "resize {} is smaller than the {}x{} crop that follows it: resize is the larger "
                "of the two, as in --resize 256 --size 224".format(self.resize, *own.size)
            )
        return replace(framing, resize=resize, resizer=None, always_resizes=True)

    def classes_for(self, own: Classes | None) -> Classes | None:
        """A count leaves a model the names that it has."""
        if self.classes is None:
            return own
        if isinstance(self.classes, str | os.PathLike):
            return read_classes(os.fspath(self.classes))
        if isinstance(self.classes, int | Integral):
            return own if own and own.count == self.classes else Classes(int(self.classes))
        return Classes(len(names := tuple(map(str, self.classes))), names)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """Those of mean, std, scale and bgr that were given, by name or by a preset."""
        given = {"mean": self.mean, "std": self.std, "scale": self.scale, "bgr": self.bgr or None}
        given = {option: value for option, value in given.items() if value is not None}
        if self.preset is not None and given:
            raise InputError(f"a preset sets {', '.join(given)} itself: give one or the other")
        return given if self.preset is None else preset(self.preset)

    @property
    def describes_model(self) -> bool:
        """Whether it says anything of the model's input, weights or output."""
        stated = self.size, self.channels, self.layout, self.weights, self.classes, self.output
        is_resized = self.resize is not None or self.interpolation is not None
        return (
            not self.rule.is_argmax
            or bool(self.preprocessing)
            or any(stated)
            or is_resized
            or self.output_name is not None
        )


@dataclass(frozen=True)
class Loaded:
    network: Any  # a module, a `Runtime`, a plain callable or a `Model`
    framing: Framing
    preprocessing: Mapping[str, Any] = field(default_factory=dict)  # its own
    classes: Classes | None = None
    layout: Layout | None = None
    has_weights: bool = False  # those that were asked for are in it already
    # What is shown and what is stored in place of the source's text, if that may hold a secret.
    name: str | None = None
    origin: str | None = None
    code_files: Sequence[Path] = ()  # the user's own, that were run to build it


def existing_file(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_file():
        raise InputError(f"{path} does not exist")
    return path
