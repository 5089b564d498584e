"""`defended`: a model with filters in front."""

from dataclasses import replace
from typing import Any

from pixelaudit.defences import Defence, parse
from pixelaudit.defences.filters import Chain
from pixelaudit.models import Model, as_model


def defended(model: Any, *defences: str | Defence) -> Model:
    """A model like any other, which filters each 8-bit image first, by these in turn."""
    inner = as_model(model)
    filters = [*map(parse, defences), *filter(None, [inner.defence])]
    if not defences:
        return inner
    chain = Chain(filters)
    texts = [*map(str, filters[: len(defences)]), *inner.settings.get("defences", [])]
    name = f"{inner.name} behind {Chain(filters[: len(defences)])}"
    settings = {**inner.settings, "defences": texts}
    added = [*texts[: len(defences)], *inner.typed.get("defence", [])]
    typed = {**inner.typed, "defence": added} if inner.typed else {}
    return replace(inner, name=name, defence=chain, settings=settings, typed=typed)
