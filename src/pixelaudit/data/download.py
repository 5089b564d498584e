"""`cifar10` as a name: fetched once into the user's cache."""

import os
from pathlib import Path

import pooch

from pixelaudit.core.errors import InputError, one_line
from pixelaudit.core.files import cache_folder

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
SPLITS = {"test": ["test_batch"], "train": [f"data_batch_{number}" for number in range(1, 6)]}


def fetch_cifar10(split: str) -> list[Path]:
    if split not in SPLITS:
        raise InputError(f"cifar10 has the splits {' and '.join(SPLITS)}, not {split!r}")
    url = os.environ.get("PIXELAUDIT_CIFAR10_URL", URL)
    cache = cache_folder()
    members = [f"cifar-10-batches-bin/{name}.bin" for name in SPLITS[split]]
    try:
        unpack = pooch.Untar(members, extract_dir="cifar10")
        pooch.retrieve(url, SHA256, "cifar-10-binary.tar.gz", cache, unpack)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot fetch CIFAR-10 ({one_line(error, 160)}): PIXELAUDIT_CIFAR10_URL names a mirror"
        ) from error
    return [cache / "cifar10" / member for member in members]
