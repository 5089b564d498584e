"""`load_model`: finds the adapter for a source."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Any, Literal, cast

from pixelaudit.core.errors import InputError
from pixelaudit.core.framing import Interpolation
from pixelaudit.models.code import file_digests
from pixelaudit.models.model import Model
from pixelaudit.models.request import Layout, Loaded, Wanted
from pixelaudit.models.runtime import Runtime, wrap_runtime
from pixelaudit.models.scores import OutputKind
from pixelaudit.models.sources import FORMS, HUBS, from_object, from_text


def load_model(
    source: Any,
    *,
    size: int | str | tuple[int, int] | None = None,
    resize: int | str | tuple[int, int] | None = None,
    interpolation: str | Enum | None = None,
    channels: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    scale: float | None = None,
    bgr: bool = False,
    preset: str | None = None,
    layout: Layout | None = None,
    weights: str | os.PathLike[str] | None = None,
    classes: Sequence[str] | int | os.PathLike[str] | None = None,
    output: OutputKind | Literal["multi-label"] | None = None,
    output_name: str | int | None = None,
    threshold: float | Sequence[float] | None = None,
    top_k: int = 1,
    device: str = "auto",
    trust: bool = False,
    timeout: float = Wanted.timeout,
    retries: int = Wanted.retries,
    rate_limit: float | None = None,
    max_batch: int = Wanted.max_batch,
) -> Model:
    """Wrap a module, a Keras model, a plain callable, or a name, file or URL as the command takes.

    A network gets floats: pixels on the scale 0..`scale` (1 unless given), in BGR order if `bgr`,
    less `mean`, over `std`; `preset` is caffe, tf or torch in their place. A plain callable gets
    uint8 (N, H, W, C) and returns scores. `size` is (height, width); it and `channels` default to
    the model's own, or else to the data's. `output_name` is the name or the place of the scores
    among several outputs, and `output` is their kind: "labels" for a model that gives only its
    answer. `classes` is their names in order, or their number. `trust` lets a model's file run
    code. The last four options are for a URL.

    An image is resized straight to `size`, unless the model has a way of its own. With `resize`,
    its shorter side is brought to that length, and its centre is cropped to `size`, as by
    torchvision's `Resize` and `CenterCrop`. `interpolation` is bilinear, or the model's own.

    The highest score is the answer, unless one of these says otherwise. `threshold` is the
    probability above which a model with two classes answers the second. With `output="multi-label"`
    each output is a label, and `threshold` is one for all or one for each. With `top_k`, an answer
    is right if the label is among that many highest scores.
    """
    kernel = interpolation.value if isinstance(interpolation, Enum) else interpolation
    wanted = Wanted(
        size, channels, mean, std, scale, bgr, preset, layout, weights, classes, output,
        output_name, device, trust, timeout, retries, rate_limit, max_batch, resize,
        cast(Interpolation | None, kernel), threshold, top_k,
    )  # fmt: skip
    return _load(source, wanted, are_options_shared=False)


def load_models(sources: Sequence[str], **options: Any) -> list[Model]:
    """Among several, one that brings its own preprocessing takes only `device` and `trust`."""
    wanted = Wanted(**options)
    if len(sources) == 1:
        return [_load(sources[0], wanted, are_options_shared=False)]
    if wanted.weights:
        raise InputError("one weights file cannot serve several models: give them one at a time")
    general = Wanted(device=wanted.device, trust=wanted.trust)
    return [
        _load(text, general if text.startswith(tuple(HUBS)) else wanted, are_options_shared=True)
        for text in sources
    ]


def as_model(source: Any) -> Model:
    return source if isinstance(source, Model) else load_model(source)


def _load(source: Any, wanted: Wanted, are_options_shared: bool) -> Model:
    given, is_ours = wanted.preprocessing, isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_ours else getattr(source, "__name__", type(source).__name__)
    loaded = from_text(name, wanted) if is_ours else from_object(source, name, wanted)
    origin, name = loaded.origin or name, loaded.name or name
    options: dict[str, Any] = {"trust": wanted.trust}
    if isinstance(model := loaded.network, Model):
        name = name if is_ours else model.name
        if wanted.describes_model and not are_options_shared:
            raise InputError(f"{name} has its own settings, so the model options would be ignored")
    else:
        model = _wrap(loaded, name, wanted, is_ours)
        stated = wanted.classes_for(None)
        weights = os.fspath(wanted.weights) if wanted.weights else None
        rule = {
            "threshold": list(wanted.rule.thresholds) or None,
            "top_k": wanted.rule.top_k if wanted.rule.top_k > 1 else None,
        }
        model = replace(
            model,
            framing=wanted.with_geometry(model.framing, name),
            classes=stated if stated and stated.names else wanted.classes_for(loaded.classes),
            output=None if wanted.output == "multi-label" else wanted.output,
            rule=wanted.rule,
            output_name=None if wanted.output_name is None else str(wanted.output_name),
            provenance=replace(model.provenance, weights=weights, rule=rule),
            wanted_device=wanted.device,
        )
        options |= {
            "size": wanted.framing.size,
            "resize": model.framing.resize,
            "interpolation": wanted.interpolation,
            "channels": wanted.channels,
            "output": wanted.output,
            **{option: value for option, value in rule.items() if value is not None},
            "layout": wanted.layout,
            "output_name": model.output_name,
            **{option: model.settings[option] for option in given if option in model.settings},
            "weights": weights,
            "classes": stated and (list(stated.names) or stated.count),
        }
    if not is_ours:
        return model
    provenance = replace(
        model.provenance, source=origin, options=options, directory=str(Path.cwd())
    )
    code = {**model.code, **file_digests(loaded.code_files)}
    return replace(model, name=name, provenance=provenance, code=code)


def _wrap(loaded: Loaded, name: str, wanted: Wanted, is_ours: bool) -> Model:
    network, preprocessing = loaded.network, {**loaded.preprocessing, **wanted.preprocessing}
    weights = None if loaded.has_weights else wanted.weights
    # Without torch loaded there can be no module, and a callable need not wait for its import.
    if "torch" in sys.modules and isinstance(network, sys.modules["torch"].nn.Module):
        from pixelaudit.models.torch_module import why_not_a_classifier, wrap_module

        is_stated = wanted.output is not None or wanted.rule.is_multi_label
        if not is_stated and (reason := why_not_a_classifier(network)):
            raise InputError(
                f"{name} does not choose one class: {reason}. If its highest output is its answer "
                "after all, say --output logits (output=)"
            )
        return wrap_module(loaded, name, preprocessing, weights, wanted.device, is_ours)
    if isinstance(network, Runtime):
        if weights is not None or wanted.device not in ("auto", "cpu"):
            raise InputError(f"{name} runs outside PyTorch, so it takes no weights and no device")
        return wrap_runtime(network, name, preprocessing)
    if isinstance(network, type) or not callable(network):
        raise InputError(f"{name} gives {network!r:.60}, which is not a model; {FORMS}")
    others = {"weights": weights is not None, "layout": loaded.layout == "nchw"}
    if ignored := [*preprocessing, *(option for option, is_set in others.items() if is_set)]:
        raise InputError(
            f"{name} is a plain callable, which gets raw uint8 pixels: "
            f"{', '.join(ignored)} would be ignored"
        )
    return Model(network, name, loaded.framing)
