"""`load_model`: finds the adapter for a source."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, require_choice
from pixelaudit.core.framing import Framing, parse_size
from pixelaudit.models.model import Model
from pixelaudit.models.outputs import OutputKind

_FORMS = "a model is file.py:factory or timm:NAME, or in Python a module or a callable"


class _AlreadyLoadedError(InputError):
    def __init__(self, model: Model) -> None:
        super().__init__(
            f"{model.name} has its own settings, so the model options would be ignored"
        )
        self.model = model


def load_model(
    source: Any,
    *,
    size: int | str | tuple[int, int] | None = None,
    channels: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    scale: float | None = None,
    bgr: bool = False,
    weights: str | os.PathLike[str] | None = None,
    classes: Sequence[str] | None = None,
    output: OutputKind | None = None,
    device: str = "auto",
) -> Model:
    """Wrap a `torch.nn.Module`, a plain callable, "file.py:factory" or "timm:NAME".

    A module gets NCHW floats: pixels on the scale 0..`scale` (1 unless given), in BGR order if
    `bgr`, less `mean`, over `std`. A plain callable gets uint8 (N, H, W, C) and returns scores.
    `size` is (height, width); it and `channels` default to those of the data.
    """
    if channels not in (None, 1, 3):
        raise InputError(f"channels must be 1 or 3, not {channels!r}")
    if output is not None:
        require_choice("output", output, OutputKind)
    framing = Framing(None if size is None else parse_size(size), channels)
    given = {"mean": mean, "std": std, "scale": scale, "bgr": bgr or None}
    preprocessing = {name: value for name, value in given.items() if value is not None}

    is_ours = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_ours else getattr(source, "__name__", type(source).__name__)
    known_classes = None
    if is_ours and name.startswith("timm:"):
        from pixelaudit.models.timm_hub import load_timm

        source, framing, own, known_classes = load_timm(
            name.removeprefix("timm:"), framing, weights
        )
        preprocessing = own | preprocessing
    elif is_ours:
        from pixelaudit.models.factory import call_factory

        source = call_factory(name, _FORMS)
    if isinstance(source, Model):
        loaded = replace(source, name=name, source=_origin(name)) if is_ours else source
        if preprocessing or size or channels or weights or classes or output:
            raise _AlreadyLoadedError(loaded)
        return loaded
    if classes is not None:
        known_classes = Classes(len(classes), tuple(map(str, classes)))

    # Without torch loaded there can be no module, and a callable need not wait for its import.
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from pixelaudit.models.torch_module import wrap_module

        pending = None if name.startswith("timm:") else weights
        model = wrap_module(source, name, framing, preprocessing, pending, device, is_ours)
    elif isinstance(source, type) or not callable(source):
        raise InputError(f"{name} gives {source!r:.60}, which is not a model; {_FORMS}")
    elif preprocessing or weights is not None:
        raise InputError(
            f"{name} is a plain callable, which gets raw uint8 pixels: "
            f"{', '.join(preprocessing) or 'weights'} would be ignored"
        )
    else:
        model = Model(source, name, framing)
    settings = {**model.settings, **({"weights": os.fspath(weights)} if weights else {})}
    again: dict[str, Any] = {}
    if is_ours:
        stated = {key: settings[key] for key in given if given[key] is not None}
        again = {"size": framing.size if size else None, "channels": channels, "output": output}
        again |= _origin(name) | stated | {"weights": weights and _absolute(weights)}
    return replace(model, classes=known_classes, output=output, settings=settings, source=again)


def _origin(name: str) -> dict[str, Any]:
    file, _, factory = name.rpartition(":")
    return {"source": f"{_absolute(file)}:{factory}" if file.endswith(".py") else name}


def _absolute(path: str | os.PathLike[str]) -> str:
    return str(Path(path).expanduser().resolve())


def as_model(source: Any) -> Model:
    return source if isinstance(source, Model) else load_model(source)


def load_models(sources: Sequence[str], **options: Any) -> list[Model]:
    """Among several, one that brings its own preprocessing takes only the `device` option."""
    if len(sources) == 1:
        return [load_model(sources[0], **options)]
    if options.get("weights"):
        raise InputError("one weights file cannot serve several models: give them one at a time")
    models = []
    for source in sources:
        try:
            is_own = source.startswith("timm:")
            models.append(
                load_model(source, **({"device": options["device"]} if is_own else options))
            )
        except _AlreadyLoadedError as loaded:
            models.append(loaded.model)
    return models
