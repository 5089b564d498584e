"""Parquet files as the Hugging Face hub stores image sets: encoded images, and a label column."""

import io
import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import (
    InputError,
    UnreadableError,
    as_input_error,
    one_line,
    require_extra,
)
from pixelaudit.core.files import require_modest_expansion
from pixelaudit.data.columns import label_column
from pixelaudit.data.dataset import Dataset, Numbers
from pixelaudit.data.depth import Depth, Samples
from pixelaudit.data.files import deep_samples, read_image, upright_size
from pixelaudit.data.labels import with_labels
from pixelaudit.data.wording import some

_ROWS_AT_ONCE = 32
# What tells one shard from the next, in the hub's, Spark's and plainer names. The first fit counts.
_SHARD_MARKS = (
    r"\d+(-of-\d+)(?:-[0-9a-f]{8,})?",
    r"(^part)[-._]\d+.*",
    r"(^|[-._ ]|part|shard|chunk|batch|data|train|test|val)\d+$",
    r"(^)(?:\d+(?=[-._ ])|[0-9a-f]{32}.*)",
    r"(part|shard|chunk)[-._]?\d+",
)


def from_parquet(source: Path, files: Sequence[Path], stated: str | None, depth: Depth) -> Dataset:
    require_extra("parquet", "pyarrow")
    import pyarrow
    from pyarrow import parquet

    if len(series := {_series(file, len(files)): file.name for file in files}) > 1:
        raise InputError(
            f"{source} holds several splits or configs ({some(list(series.values()))}): "
            "give one file, or a folder of one split's numbered shards"
        )

    def parts_of(column: str) -> list[Any]:
        return [parquet.read_table(file, columns=[column])[0] for file in files]

    def values(place: int) -> list[Any]:
        return [value for part in parts_of(others[place]) for value in part.to_pylist()]

    with as_input_error(
        f"{source} is not readable as Parquet",
        pyarrow.ArrowException,
        OSError,
        KeyError,
        ValueError,
        AttributeError,
    ):
        schema, *other_schemas = map(parquet.read_schema, files)
        rows = _Rows(files, _image_column(source, schema))
        others = [field.name for field in schema if "binary" not in str(field.type)]
        place = label_column(str(source), others, values, stated)
        column = None if place is None else others[place]
        parts = [] if column is None else parts_of(column)
        names = _class_names(schema, column)
        if any(_class_names(other, column) != names for other in other_schemas):
            raise InputError(f"the files in {source} have different classes: give one of them")
    if not rows.count:
        raise InputError(f"{source} holds no images")
    # Rows far apart are slow to reach, so the first ones show whether others need a look.
    glance = range(min(rows.count, _ROWS_AT_ONCE))
    depth, notes = depth.settled(str(source), rows.count, rows.deep_samples, glance)
    if len(files) > 1:
        notes.append(f"{len(files)} shards were read as one set: {some([f.name for f in files])}.")

    def read(index: int) -> Pixels:
        return read_image(rows.file(index), depth, f"image {index} of {source}")

    dataset = Dataset(str(source), Numbers(rows.count), read, 3, measure=rows.measure, notes=notes)
    if not parts:
        return dataset
    if any(part.null_count for part in parts):
        raise InputError(f"{source} has rows without a {column}")
    labels = np.concatenate([part.to_numpy() for part in parts])
    if labels.dtype == object and np.ndim(labels[0]):  # one-hot rows
        is_even = len(set(map(len, labels))) == 1
        labels = np.stack(list(labels)) if is_even else np.empty(0)
    if labels.size and (labels == -1).all():  # the hub's mark of a split whose labels are withheld
        return dataset.noting(f"The column {column!r} holds only -1, so there are no labels.")
    dataset = with_labels(dataset, labels).noting(f"The labels are from the column {column!r}.")
    has_names = (
        names and dataset.label_names is None and 0 <= labels.min() <= labels.max() < len(names)
    )
    return replace(dataset, label_names=names, has_model_indices=False) if has_names else dataset


def _series(file: Path, count: int) -> str:
    """A file's name without its shard's number."""
    stem = file.stem.lower().removesuffix(".snappy")
    number = re.search(r"[-._ ]([1-9]\d*)$", stem)
    if number and int(number[1]) > count and "-of-" not in stem:
        return stem  # too high for a shard's, as in cifar-100 or test-224
    mark = next((mark for mark in _SHARD_MARKS if re.search(mark, stem)), None)
    return stem if mark is None else re.sub(mark, r"\1", stem)


def _class_names(schema: Any, column: str | None) -> Any:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features", {}).get(column, {}).get("names")


def _image_column(source: Path, schema: Any) -> str:
    found = [field.name for field in schema if "binary" in str(field.type)]
    found = [name for name in found if name in ("image", "img")] or found
    if len(found) != 1:
        raise InputError(
            f"{source} has the columns {schema.names}: call the encoded images 'image'"
        )
    return str(found[0])


class _Rows:
    """Reads forwards through one row group, a few rows at a time."""

    def __init__(self, files: Sequence[Path], column: str) -> None:
        from pyarrow import parquet

        self._column = column
        self._groups: list[tuple[Path, int]] = []
        sizes = []
        for file in files:
            facts = parquet.read_metadata(file)
            groups = [facts.row_group(number) for number in range(facts.num_row_groups)]
            require_modest_expansion(file, sum(group.total_byte_size for group in groups))
            self._groups += [(file, number) for number in range(len(groups))]
            sizes += [group.num_rows for group in groups]
        self._starts = [0, *accumulate(sizes)]
        self.count = self._starts[-1]
        self._group, self._first = -1, 0
        self._batch: Any = ()
        self._batches: Iterator[Any] = iter(())

    def deep_samples(self, index: int) -> Samples | None:
        try:
            return deep_samples(self.file(index))
        except UnreadableError:
            return None

    def measure(self, index: int) -> tuple[int, int] | None:
        try:
            return upright_size(self.file(index))
        except UnreadableError:
            return None

    def file(self, index: int) -> io.BytesIO:
        import pyarrow
        from pyarrow import parquet

        group = bisect_right(self._starts, index) - 1
        try:
            if group != self._group or index < self._first:
                path, number = self._groups[group]
                file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
                self._batches = file.iter_batches(_ROWS_AT_ONCE, [number], [self._column], False)
                self._group, self._first, self._batch = group, self._starts[group], ()
            while index >= self._first + len(self._batch):
                self._first += len(self._batch)
                self._batch = next(self._batches).column(0)
            cell = self._batch[index - self._first].as_py()
        except (pyarrow.ArrowException, OSError, ValueError, StopIteration) as error:
            self._group = -1
            raise UnreadableError(f"in a damaged row group ({one_line(error)})") from error
        encoded = cell.get("bytes") if isinstance(cell, dict) else cell
        return io.BytesIO(encoded if isinstance(encoded, bytes) else b"")
