"""A run's outcomes as a file for other programs."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from pixelaudit.core.errors import InputError, require_extra
from pixelaudit.core.files import replacing


def export(read: Callable[[], pd.DataFrame], path: Path, overwrite: bool) -> Path:
    if (write := _WRITERS.get(path.suffix.lower())) is None:
        raise InputError(f"the file's name must end in {', '.join(_WRITERS)}, unlike {path}")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists: choose another name, or replace it with --force")
    with replacing(path) as draft:
        write(read(), draft)
    return path


def _csv(frame: pd.DataFrame, path: Path) -> None:
    # A spreadsheet would run a cell that starts like a formula.
    texts = [(name, frame[name]) for name in ("attack", "name", "reason", "path")]
    escaped = {
        name: text.str.replace(r"^(\s*[=+\-@]|[\t\r])", r"'\1", regex=True) for name, text in texts
    }
    lists = {
        str(name): [
            " ".join(map(str, cell)) if isinstance(cell, tuple) else cell for cell in column
        ]
        for name, column in frame.items()
        if column.dtype == object
    }
    frame.assign(**escaped, **lists).to_csv(path, index=False, lineterminator="\r\n")


def _parquet(frame: pd.DataFrame, path: Path) -> None:
    require_extra("parquet", "pyarrow")
    frame.to_parquet(path, index=False)


def _json(frame: pd.DataFrame, path: Path) -> None:
    frame.to_json(path, orient="records", double_precision=15)


_WRITERS = {".csv": _csv, ".parquet": _parquet, ".json": _json}
