"""`load_model`: finds the adapter for a source."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, require_choice
from pixelaudit.core.framing import Framing, parse_size
from pixelaudit.models.code import file_digests
from pixelaudit.models.model import Model
from pixelaudit.models.preprocessing import preset as preset_values
from pixelaudit.models.request import Layout, Loaded, Serving, Wanted
from pixelaudit.models.runtime import Runtime, wrap_runtime
from pixelaudit.models.scores import OutputKind
from pixelaudit.models.sources import FORMS, HUBS, URLS, from_object, from_text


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
    preset: str | None = None,
    layout: Layout | None = None,
    weights: str | os.PathLike[str] | None = None,
    classes: Sequence[str] | None = None,
    output: OutputKind | None = None,
    output_name: str | int | None = None,
    device: str = "auto",
    trust: bool = False,
    timeout: float = Serving.timeout,
    retries: int = Serving.retries,
    rate_limit: float | None = None,
    max_batch: int = Serving.max_batch,
) -> Model:
    """Wrap a module, a Keras model, a plain callable, or a name, file or URL as the command takes.

    A network gets floats: pixels on the scale 0..`scale` (1 unless given), in BGR order if `bgr`,
    less `mean`, over `std`; `preset` is caffe, tf or torch in their place. A plain callable gets
    uint8 (N, H, W, C) and returns scores. `size` is (height, width); it and `channels` default to
    the model's own, or else to the data's. `output_name` is the name or the place of the scores
    among several outputs, and `output` is their kind. `trust` lets a model's file run code. The
    last four options are for a URL.
    """
    if channels not in (None, 1, 3):
        raise InputError(f"channels must be 1 or 3, not {channels!r}")
    for option, value, choices in (("output", output, OutputKind), ("layout", layout, Layout)):
        if value is not None:
            require_choice(option, value, choices)
    given = {"mean": mean, "std": std, "scale": scale, "bgr": bgr or None}
    given = {option: value for option, value in given.items() if value is not None}
    if preset is not None and given:
        raise InputError(f"a preset sets {', '.join(given)} itself: give one or the other")
    given = given if preset is None else preset_values(preset)
    framing = Framing(None if size is None else parse_size(size), channels)
    serving = Serving(timeout, retries, rate_limit, max_batch)
    wanted = Wanted(framing, layout, weights, classes, trust, serving)

    is_ours = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_ours else getattr(source, "__name__", type(source).__name__)
    loaded = from_text(name, wanted) if is_ours else from_object(source, name, wanted)
    origin = _origin(loaded.origin or name) if is_ours else {}
    typed: dict[str, Any] = {"source": loaded.origin or name, "trust": trust} if is_ours else {}
    name, output_name = loaded.name or name, None if output_name is None else str(output_name)
    code = file_digests(loaded.code_files)
    if isinstance(ready := loaded.network, Model):
        if is_ours:
            ready = replace(
                ready, name=name, source=origin, typed=typed, code={**ready.code, **code}
            )
        if given or size or channels or layout or weights or classes or output or output_name:
            raise _AlreadyLoadedError(ready)
        return ready
    if output is None and _is_module(loaded.network):
        _require_classifier(loaded.network, name)
    model = _wrap(loaded, name, given, None if loaded.has_weights else weights, device, is_ours)
    settings = {**model.settings, **({"weights": os.fspath(weights)} if weights else {})}
    again: dict[str, Any] = {}
    if is_ours:
        again = {"size": framing.size, "channels": channels, "output": output, "layout": layout}
        again |= {"output_name": output_name}
        again |= {option: settings[option] for option in given if option in settings}
        names = None if classes is None else list(map(str, classes))
        typed |= again | {"weights": settings.get("weights"), "classes": names}
        again |= origin | {"weights": weights and _absolute(weights)}
    known = loaded.classes if classes is None else Classes(len(classes), tuple(map(str, classes)))
    return replace(
        model,
        classes=known,
        output=output,
        output_name=output_name,
        code=code,
        settings=settings,
        source=again,
        typed=typed,
        wanted_device=device,
    )


def _wrap(
    loaded: Loaded,
    name: str,
    given: Mapping[str, Any],
    weights: str | os.PathLike[str] | None,
    device: str,
    is_ours: bool,
) -> Model:
    network, preprocessing = loaded.network, {**loaded.preprocessing, **given}
    if _is_module(network):
        from pixelaudit.models.torch_module import wrap_module

        return wrap_module(loaded, name, preprocessing, weights, device, is_ours)
    if isinstance(network, Runtime):
        if weights is not None or device not in ("auto", "cpu"):
            raise InputError(f"{name} runs outside PyTorch, so it takes no weights and no device")
        return wrap_runtime(network, name, preprocessing)
    if isinstance(network, type) or not callable(network):
        raise InputError(f"{name} gives {network!r:.60}, which is not a model; {FORMS}")
    if ignored := [
        *preprocessing,
        *["weights"] * (weights is not None),
        *["layout"] * (loaded.layout == "nchw"),
    ]:
        raise InputError(
            f"{name} is a plain callable, which gets raw uint8 pixels: "
            f"{', '.join(ignored)} would be ignored"
        )
    return Model(network, name, loaded.framing)


def _is_module(network: Any) -> bool:
    # Without torch loaded there can be no module, and a callable need not wait for its import.
    return "torch" in sys.modules and isinstance(network, sys.modules["torch"].nn.Module)


def _require_classifier(module: Any, name: str) -> None:
    from pixelaudit.models.torch_module import why_not_a_classifier

    if reason := why_not_a_classifier(module):
        raise InputError(
            f"{name} does not choose one class: {reason}. If its highest output is its answer "
            "after all, say --output logits (output=)"
        )


def _origin(name: str) -> dict[str, Any]:
    file, _, factory = name.rpartition(":")
    if name.startswith((*HUBS, *URLS)):
        return {"source": name}
    return {"source": f"{_absolute(file)}:{factory}" if file.endswith(".py") else _absolute(name)}


def _absolute(path: str | os.PathLike[str]) -> str:
    return str(Path(path).expanduser().resolve())


def as_model(source: Any) -> Model:
    return source if isinstance(source, Model) else load_model(source)


def load_models(sources: Sequence[str], **options: Any) -> list[Model]:
    """Among several, one that brings its own preprocessing takes only `device` and `trust`."""
    if len(sources) == 1:
        return [load_model(sources[0], **options)]
    if options.get("weights"):
        raise InputError("one weights file cannot serve several models: give them one at a time")
    models = []
    for source in sources:
        general: dict[str, Any] = {
            option: options[option] for option in ("device", "trust") if option in options
        }
        try:
            models.append(
                load_model(source, **(general if source.startswith(tuple(HUBS)) else options))
            )
        except _AlreadyLoadedError as loaded:
            models.append(loaded.model)
    return models
