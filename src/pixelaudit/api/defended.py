"""`defended`: a model with filters in front."""

from dataclasses import replace
from typing import Any

from pixelaudit.defences import Defence, parse
from pixelaudit.defences.filters import Chain
from pixelaudit.models import Model, as_model


def defended(model: Any, *defences: str | Defence) -> Model:
    """A model like any other, which filters each 8-bit image first, by these in turn."""
    inner = as_model(model)
    if not (filters := list(map(parse, defences))):
        return inner
    return replace(
        inner,
        name=f"{inner.name} behind {Chain(filters)}",
        defence=Chain(filters if inner.defence is None else [*filters, inner.defence]),
        provenance=inner.provenance.behind(*map(str, filters)),
    )
