"""A model that gives only its answer. That is read as a probability of 1 for one class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pixelaudit.core.arrays import Floats
from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.models.outputs import Outputs, as_rows, output_named

_SAY_CLASSES = "give their names in order, or their number, with --classes (classes=)"


def are_plainly_answers(output: NDArray[Any], count: int) -> bool:
    """A float or a narrow integer could also be the score of a model with one output."""
    is_wide_integer = output.dtype.kind in "iu" and output.itemsize >= 4
    return output.size == count and (is_wide_integer or output.dtype == bool or _is_text(output))


def choose_answers(outputs: Outputs, count: int) -> str:
    """The name of the one output that can be the answers to these `count` images."""
    possible = [name for name, output in outputs.items() if are_plainly_answers(output, count)]
    if len(outputs) == 1 or len(possible) == 1:
        return (possible or list(outputs))[0]
    raise InputError(
        f"it is not clear which of its outputs, {', '.join(outputs) or 'nothing'}, is its answer: "
        "say which with --output-name (output_name=)"
    )


def classes_of(output: NDArray[Any], count: int, likely: Classes | None) -> Classes:
    """For a model whose classes were not stated. `likely` are those of the data."""
    if (rows := _one_hot_rows(output, count)) is not None:
        return Classes(rows.shape[1])
    if output.dtype == bool:
        return Classes(2)
    if likely is None:
        raise InputError(
            f"it gives only its answer, and the data does not settle its classes: {_SAY_CLASSES}"
        )
    return likely if _is_text(output) else Classes(likely.count)


def one_hot(outputs: Outputs, name: str, count: int, classes: Classes | None) -> Floats:
    if classes is None:
        raise InputError(f"a model that gives only its answer needs its classes: {_SAY_CLASSES}")
    output = output_named(outputs, name, count)
    if (rows := _one_hot_rows(output, count)) is not None:
        return rows.astype(np.float32)
    if output.size != count:
        raise ModelError(
            f"it returned {output.dtype} of shape {output.shape} for {count} images, "
            "and not one class for each"
        )
    indices = [_index(answer, classes) for answer in output.ravel().tolist()]
    return np.asarray(np.array(indices)[:, None] == np.arange(classes.count), np.float32)


def _index(answer: Any, classes: Classes) -> int:
    answer = answer.decode(errors="replace") if isinstance(answer, bytes) else answer
    if isinstance(answer, str):
        try:
            return classes.index(answer)
        except InputError:
            pass
    elif not isinstance(answer, int | float) or answer % 1 != 0:
        raise ModelError(f"it answered {answer!r:.40}, which is neither a class number nor a name")
    elif 0 <= answer < classes.count:
        return int(answer)
    raise ModelError(
        f"it answered {answer!r:.40}, which is not one of its {classes.count} classes: "
        f"{_SAY_CLASSES}"
    )


def _is_text(output: NDArray[Any]) -> bool:
    return output.size > 0 and isinstance(output.flat[0], str | bytes)


def _one_hot_rows(output: NDArray[Any], count: int) -> NDArray[Any] | None:
    if (rows := as_rows(output, count)) is None or rows.shape[1] == 1:
        return None
    return rows if np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all() else None
