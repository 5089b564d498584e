"""CIFAR-10's binary batches: a label byte, then three planes of 32x32, for each image."""

from pathlib import Path

import numpy as np

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.data.dataset import Dataset
from pixelaudit.data.depth import UNSTATED, Depth, Samples

_RECORD = 1 + 3 * 32 * 32
_CLASSES = [
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
]


def batch_files(path: Path) -> list[Path]:
    """The batches that `path` stands for. A folder means its test batch, if it has one."""
    if path.is_dir():
        return list(path.glob("test_batch.bin")) or sorted(path.glob("data_batch_*.bin"))
    return [path] if path.suffix.lower() == ".bin" else []


def from_cifar(files: list[Path], depth: Depth = UNSTATED) -> Dataset:
    batches = [_records(file) for file in files]
    places = [(batch, row) for batch, records in enumerate(batches) for row in range(len(records))]

    def read(index: int) -> Pixels:
        batch, row = places[index]
        image = np.array(batches[batch][row, 1:].reshape(3, 32, 32).transpose(1, 2, 0), order="C")
        return depth.pixels(Samples(image), f"image {row} of {files[batch]}")

    _, notes = depth.settled(str(files[0]), len(places), lambda _: None, glance=())
    return Dataset(
        source=str(files[0] if len(files) == 1 else files[0].parent),
        names=[f"{files[batch].stem}-{row}" for batch, row in places],
        read=read,
        channels=3,
        labels=np.concatenate([records[:, 0] for records in batches]).astype(np.int64),
        label_names=_CLASSES,
        notes=notes,
    )


def _records(file: Path) -> Pixels:
    size = file.stat().st_size
    if size and size % _RECORD == 0:
        records: Pixels = np.memmap(file, np.uint8, "r").reshape(-1, _RECORD)
        if records[:, 0].max() < len(_CLASSES):
            return records
    raise InputError(
        f"{file} is not a CIFAR-10 binary batch: those hold {_RECORD}-byte records "
        "that each start with a label from 0 to 9"
    )
