"""`defended`: a model with defences in front."""

from dataclasses import replace
from typing import Any

from pixelaudit.core.errors import InputError
from pixelaudit.defences import Defence, Masking, parse
from pixelaudit.defences.filters import Chain
from pixelaudit.models import Model, as_model


def defended(model: Any, *defences: str | Defence) -> Model:
    """A model like any other, which passes each 8-bit image through these in turn.

    `masking` must be the first. The filters after it then act on each of its views.
    """
    inner = as_model(model)
    if not (chosen := list(map(parse, defences))):
        return inner
    if inner.masking or any(isinstance(defence, Masking) for defence in chosen[1:]):
        raise InputError(
            "masking must be the first defence, and can be used only once: anything in front of it "
            "could spread a changed pixel past its masks"
        )
    outer = replace(
        inner,
        name=f"{inner.name} behind {Chain(chosen)}",
        provenance=inner.provenance.behind(*map(str, chosen)),
    )
    if isinstance(first := chosen[0], Masking):
        inner.require_one_class("masking")
        outer, chosen = replace(outer, masking=first.layout), chosen[1:]
    if not chosen:
        return outer
    return replace(outer, defence=Chain([*chosen, *filter(None, [inner.defence])]))
