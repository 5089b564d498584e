"""Forms of data that are not read, each with what to give in its place."""

import re
from pathlib import Path

from pixelaudit.core.errors import InputError
from pixelaudit.core.impostors import require_no_impostor

_AS_NPZ = "save its images and labels with numpy.savez(FILE, images=..., labels=...)"
_CIFAR_PICKLES = ("test_batch", "data_batch_1", "batches.meta", "meta")
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".7z", ".rar")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_FEWEST_PIXELS = 64


def refuse_other_forms(path: Path) -> None:
    files = [path / name for name in _CIFAR_PICKLES] if path.is_dir() else [path]
    if any(_PICKLE.match(_start_of(file)) for file in files):
        raise InputError(
            f"{path} is pickled, and loading a pickle could run code: for CIFAR-10, give cifar10 "
            f"or the batches of its binary version; otherwise {_AS_NPZ}"
        )
    if not path.is_file():
        return
    require_no_impostor(path)
    name = path.name.lower()
    if name.endswith(_ARCHIVES):
        raise InputError(f"{path} is an archive: unpack it, and give the folder")
    if name.endswith((".pt", ".pth", ".h5", ".hdf5", ".mat")):
        raise InputError(f"{path} is not a form of data that can be read: {_AS_NPZ}")
    if name.endswith((".csv", ".tsv", ".jsonl")):
        widest = max(len(re.findall(rb"[\d.]+", line)) for line in _start_of(path).splitlines())
        if widest >= _FEWEST_PIXELS:
            raise InputError(
                f"{path} holds rows of pixels, which do not say an image's shape: reshape them "
                f"to (N, H, W, C), and {_AS_NPZ}"
            )
        raise InputError(
            f"{path} is a table: give the images' folder as the data, and the table with --labels"
        )


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(2**16)
