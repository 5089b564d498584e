"""MNIST's idx files, gzipped or not: a header with the shape, and then the bytes."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError, as_input_error
from pixelaudit.core.files import require_modest_expansion
from pixelaudit.core.impostors import require_no_impostor
from pixelaudit.data.arrays import from_arrays
from pixelaudit.data.dataset import Dataset
from pixelaudit.data.depth import Depth
from pixelaudit.data.labels import with_labels
from pixelaudit.data.wording import some

_NAME = re.compile(r".*(idx\d?|ubyte)(\.gz)?", re.IGNORECASE)
_OF_BYTES, _GZIP = b"\0\0\x08", b"\x1f\x8b"


def is_idx(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name)) and path.is_file()


def idx_images(path: Path) -> Path | None:
    """The file that `path` stands for. A folder means its test set, if it has one."""
    if not path.is_dir():
        return path if is_idx(path) else None
    files = sorted(filter(is_idx, path.glob("[!.]*images?idx3*")))
    files = [file for file in files if re.search("t10k|test", file.name)] or files
    if len({file.name.removesuffix(".gz") for file in files}) > 1:
        raise InputError(f"{path} holds several sets ({some([f.name for f in files])}): give one")
    return files[0] if files else None


def from_idx(path: Path, depth: Depth, has_other_labels: bool) -> Dataset:
    images = read_idx(path)
    if images.ndim not in (3, 4):
        raise InputError(f"{path} holds labels, not images: give it with --labels")
    dataset = from_arrays(images[..., None] if images.ndim == 3 else images, depth, str(path))
    name = re.sub("images(.)idx3", r"labels\1idx1", path.name).removesuffix(".gz")
    partners = [path.with_name(name + end) for end in ("", ".gz") if "labels" in name]
    if has_other_labels or (partner := next(filter(Path.is_file, partners), None)) is None:
        return dataset
    return with_labels(dataset, read_idx(partner)).noting(f"The labels are from {partner.name}.")


def read_idx(path: Path) -> Pixels:
    require_no_impostor(path)
    with path.open("rb") as file:
        is_gzipped = file.read(2) == _GZIP  # browsers unpack a download, and keep its name
    problem = f"{path} is not a whole idx file of bytes"
    with (
        as_input_error(problem, OSError, EOFError, ValueError, struct.error, zlib.error),
        gzip.open(path) if is_gzipped else path.open("rb") as content,
    ):
        kind, rank = struct.unpack("3sB", content.read(4))
        if kind != _OF_BYTES:
            raise InputError(f"{problem}: save its array as .npy")
        shape = struct.unpack(f">{rank}I", content.read(4 * rank))
        require_modest_expansion(path, size := math.prod(shape))
        return np.frombuffer(content.read(size + 1), np.uint8).reshape(shape)
