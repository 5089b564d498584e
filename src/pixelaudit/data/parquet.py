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
from pixelaudit.core.errors import InputError, one_line, require_extra
from pixelaudit.core.limits import require_modest_expansion
from pixelaudit.data.dataset import Dataset, Numbers, UnreadableError
from pixelaudit.data.files import read_image, upright_size
from pixelaudit.data.label_table import label_heading
from pixelaudit.data.labels import with_labels

_ROWS_AT_ONCE = 32


def from_parquet(source: Path, files: Sequence[Path], label_column: str | None) -> Dataset:
    require_extra("parquet", "pyarrow")
    import pyarrow
    from pyarrow import parquet

    splits = {re.match("(train|test|val|)", file.name)[0] for file in files}  # type: ignore[index]
    if len(splits) > 1:
        raise InputError(f"{source} holds several splits: give one file, or a folder of one split")
    try:
        schema = parquet.read_schema(files[0])
        rows = _Rows(files, _image_column(source, schema))
        column = _label_column(source, schema, label_column)
        parts = [parquet.read_table(f, columns=[column])[0] for f in files] if column else []
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise InputError(f"{source} is not readable as Parquet ({one_line(error)})") from error
    if not rows.count:
        raise InputError(f"{source} holds no images")
    dataset = Dataset(str(source), Numbers(rows.count), rows.read, 3, measure=rows.measure)
    if not parts:
        return dataset
    if any(part.null_count for part in parts):
        raise InputError(f"{source} has rows without a {column}")
    labels = np.concatenate([part.to_numpy() for part in parts])
    if labels.dtype == object and np.ndim(labels[0]):  # one-hot rows
        is_even = len(set(map(len, labels))) == 1
        labels = np.stack(list(labels)) if is_even else np.empty(0)
    if labels.size and (labels == -1).all():  # the hub's mark of a split whose labels are withheld
        return dataset
    dataset = with_labels(dataset, labels)
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = described.get("info", {}).get("features", {}).get(column, {}).get("names")
    has_names = (
        names and dataset.label_names is None and 0 <= labels.min() <= labels.max() < len(names)
    )
    return replace(dataset, label_names=names) if has_names else dataset


def _image_column(source: Path, schema: Any) -> str:
    found = [field.name for field in schema if "binary" in str(field.type)]
    found = [name for name in found if name in ("image", "img")] or found
    if len(found) != 1:
        raise InputError(
            f"{source} has the columns {schema.names}: call the encoded images 'image'"
        )
    return str(found[0])


def _label_column(source: Path, schema: Any, stated: str | None) -> str | None:
    if stated is not None and stated not in schema.names:
        raise InputError(f"{source} has no column {stated!r}, only {schema.names}")
    if stated or (place := label_heading(schema.names)) is not None:
        return stated or str(schema.names[place])
    others = [
        field.name
        for field in schema
        if "binary" not in str(field.type)
        and not re.fullmatch("(im(age|g).?)?id|.*(path|file).*", field.name)
    ]
    if others:  # going on without labels that are there would change the result
        raise InputError(f"{source} has the columns {others}: say which has the labels (--labels)")
    return None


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

    def read(self, index: int) -> Pixels:
        return read_image(self._file(index))

    def measure(self, index: int) -> tuple[int, int] | None:
        try:
            return upright_size(self._file(index))
        except UnreadableError:
            return None

    def _file(self, index: int) -> io.BytesIO:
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
        except (pyarrow.ArrowException, OSError, StopIteration) as error:
            self._group = -1
            raise UnreadableError(f"in a damaged row group ({one_line(error)})") from error
        cell = self._batch[index - self._first].as_py()
        return io.BytesIO((cell.get("bytes") if isinstance(cell, dict) else cell) or b"")
