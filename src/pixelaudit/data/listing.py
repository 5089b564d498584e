"""The files under a folder, without those that systems and pixelaudit itself leave there."""

import os
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from pixelaudit.core.errors import InputError
from pixelaudit.data.files import SUFFIXES
from pixelaudit.data.formats import is_unmarked_dicom
from pixelaudit.data.wording import left_out_notes, some

_JUNK = re.compile(
    r"\._.*|\.trash.*|\.(git|svn|hg|dvc|cache|venv|ipynb_checkpoints)|__macosx|__pycache__|@eadir"
    r"|\$recycle\.bin|(eh)?thumbs\.db|desktop\.ini|icon\r|.*:zone\.identifier",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listing:
    """Paths from the root, in order."""

    images: list[str]
    others: list[str]  # hidden images too


def list_files(root: Path) -> Listing:
    images, others = [], []
    for file in _walk(root, "", set()):
        is_image = file.lower().endswith(SUFFIXES) or is_unmarked_dicom(root / file)
        is_hidden = "/." in f"/{file}"
        if is_image and not is_hidden:
            images.append(file)
        elif is_image or not is_hidden:
            others.append(file)
    return Listing(images, others)


def list_images(root: Path) -> Listing:
    """There is at least one image."""
    if not (listing := list_files(root)).images:
        only = f", only {some(listing.others)}" if listing.others else ""
        raise InputError(f"{root} holds no images{only}")
    return listing


def notes_on_the_rest(source: Path, used: Sequence[Path]) -> list[str]:
    if not source.is_dir():
        return []
    listing, names = list_files(source), {file.name for file in used}
    return left_out_notes([file for file in listing.images + listing.others if file not in names])


def subfolders(root: Path) -> list[str]:
    return [name for name in _entries(root)[1] if not name.startswith(".")]


def _walk(folder: Path, prefix: str, above: Set[Path]) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    files, folders = _entries(folder)
    yield from (prefix + name for name in files)
    for name in folders:
        yield from _walk(folder / name, f"{prefix}{name}/", above | {real})


def _entries(folder: Path) -> tuple[list[str], list[str]]:
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if _JUNK.fullmatch(entry.name):
                continue
            if not entry.is_dir():
                files.append(entry.name)
            elif _is_data(folder / entry.name):
                folders.append(entry.name)
    return sorted(files), sorted(folders)


def _is_data(folder: Path) -> bool:
    """Our own pictures, saved inside the data, must not turn into a class."""
    if folder.name.startswith(".") and not os.access(folder, os.R_OK | os.X_OK):
        return False  # the system's own
    homes = folder.iterdir() if folder.name == "runs" else [folder]
    marks = "run.sqlite", "map.npz", "pixels.json"
    return not any((home / name).exists() for home in homes for name in marks)
