"""Finds the class scores among a model's outputs."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.core.logits import softmax

Outputs = dict[str, NDArray[Any]]

_NOT_SCORES = re.compile("aux|feat|embed|hidden|poole[rd]|attention|^loss$", re.IGNORECASE)


def named_outputs(result: Any, name: str = "") -> dict[str, Any]:
    """Each array in a result, under its key, field or place. A bare array has no name."""
    if isinstance(result, Mapping):
        parts = dict(result)
    elif isinstance(result, tuple) and hasattr(result, "_fields"):
        parts = dict(zip(result._fields, result, strict=True))
    elif _is_tuple_of_outputs(result) or _is_list_of_outputs(result):
        parts = dict(enumerate(result))
    elif hasattr(result, "logits"):
        parts = {"logits": result.logits}
    else:
        return {} if result is None else {name: result}
    found: dict[str, Any] = {}
    for key, part in parts.items():
        found |= named_outputs(part, f"{name}.{key}" if name else str(key))
    return found


def _is_tuple_of_outputs(result: Any) -> bool:
    """A tuple may also be the answers themselves, with one for each image."""
    return isinstance(result, tuple) and not (result and all(map(np.isscalar, result)))


def _is_list_of_outputs(result: Any) -> bool:
    """A list may also be the scores themselves, with a row for each image."""
    if not isinstance(result, list) or not result:
        return False
    return any(np.ndim(item) >= 2 for item in (result[0], result[-1]))


def as_rows(output: NDArray[Any], count: int) -> NDArray[Any] | None:
    """(images, values), or None if the output is not a row of numbers for each image."""
    rows = np.atleast_1d(output.squeeze())
    has_rows = count == 1 or len(rows) == count
    if output.dtype.kind not in "biuf" or rows.ndim > min(2, count) or not has_rows:
        return None
    return rows.reshape(count, -1) if rows.size else None


def choose_output(outputs: Outputs, count: int, classes: Classes | None) -> str:
    """The name of the one output that can be the scores of these `count` images."""
    if len(outputs) == 1:
        return next(iter(outputs))
    rows = {
        name: table
        for name, output in outputs.items()
        if (table := as_rows(output, count)) is not None
    }
    indices = [table for table in rows.values() if _are_indices(table)]
    possible = {
        name: table
        for name, table in rows.items()
        if not _are_indices(table)
        and not _NOT_SCORES.search(name)
        # Beside class numbers of its own shape, an output holds the confidence in those classes.
        and not any(table.shape == other.shape for other in indices)
        and (classes is None or classes.count == max(table.shape[1], 2))
    }
    # Logits go first: of two outputs that agree, they are the one that does not saturate.
    for name in sorted(possible, key=lambda name: -np.abs(possible[name]).max()):
        if all(_follows_from(other, possible[name]) for other in possible.values()):
            return name
    shown = ", ".join(f"{name} {output.shape[1:]}" for name, output in outputs.items())
    if not possible:
        raise InputError(
            f"none of its outputs, {shown or 'nothing'}, is plainly a score for each class: "
            "name the scores with --output-name (output_name=), or say --output labels if it "
            "gives only its answer"
        )
    raise InputError(
        f"more than one of its outputs, {shown}, could be the class scores: "
        "say which with --output-name (output_name=)"
    )


def _are_indices(table: NDArray[Any]) -> bool:
    """One class number for each image, or a few different ones."""
    if table.dtype.kind == "f":
        return False
    is_distinct = (np.diff(np.sort(table.astype(int)), axis=1) > 0).all()
    return bool(table.shape[1] == 1 or (table.itemsize >= 4 and table.min() >= 0 and is_distinct))


def _follows_from(other: NDArray[Any], scores: NDArray[Any]) -> bool:
    """Whether `other` is these scores again in some form, or the highest few of them."""
    scores = scores.astype(np.float64)
    with np.errstate(all="ignore"):
        forms = [scores, 1 / (1 + np.exp(-scores))]
        if scores.shape[1] > 1:
            forms += [softmax(scores), np.log(softmax(scores)), np.log(scores), np.exp(scores)]
    width = other.shape[1]
    if width < scores.shape[1]:
        forms = [-np.sort(-form, axis=1)[:, :width] for form in forms]
    return width <= scores.shape[1] and any(
        np.allclose(other, form, rtol=1e-2, atol=1e-4, equal_nan=True) for form in forms
    )


def output_named(outputs: Outputs, name: str, count: int) -> NDArray[Any]:
    if name not in outputs:
        raise ModelError(f"it gave no output {name!r} for {count} images, only {list(outputs)}")
    return outputs[name]


def scores_in(outputs: Outputs, name: str, count: int) -> NDArray[Any]:
    output = output_named(outputs, name, count)
    if (rows := as_rows(output, count)) is None:
        raise ModelError(
            f"it returned {output.dtype} of shape {output.shape} for {count} images, "
            "and not a row of scores for each"
        )
    if rows.dtype.kind != "f" and rows.shape[1] == 1:
        raise ModelError(
            "it returned one integer for each image: if those are class numbers, "
            "say --output labels (output=)"
        )
    return rows.astype(np.result_type(rows.dtype, np.float32))
