"""Images in: arrays, archives, files and folders, all as one `Dataset`."""

import os
from pathlib import Path
from typing import Any

from pixelaudit.core.errors import InputError
from pixelaudit.data.arrays import from_arrays, from_npz
from pixelaudit.data.cifar import batch_files, from_cifar
from pixelaudit.data.dataset import Dataset
from pixelaudit.data.files import from_file, from_folder
from pixelaudit.data.labels import with_labels

__all__ = ["Dataset", "open_data"]


def open_data(source: Any, labels: Any = None) -> Dataset:
    """Open any data source. `labels`, if given, replace those that it holds."""
    if isinstance(source, Dataset):
        dataset = source
    elif isinstance(source, str | os.PathLike):
        dataset = _from_path(Path(source).expanduser())
    else:
        dataset = from_arrays(source)
    return dataset if labels is None else with_labels(dataset, labels)


def _from_path(path: Path) -> Dataset:
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if batches := batch_files(path):
            return from_cifar(batches)
        if path.is_dir():
            return from_folder(path)
        return from_npz(path) if path.suffix.lower() == ".npz" else from_file(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error
