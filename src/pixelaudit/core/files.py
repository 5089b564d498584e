"""Where files go, writing one whole or not at all, and how far one may expand."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pixelaudit.core.errors import InputError

DATABASE = "run.sqlite"  # a folder that has it holds a run
# Images and weights compress a few times. A file may expand to either of these.
_ALWAYS_ALLOWED, _MOST_EXPANSION = 2**30, 50


def cache_folder() -> Path:
    import pooch

    return Path(os.environ.get("PIXELAUDIT_CACHE") or pooch.os_cache("pixelaudit"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` once it is complete."""
    draft = path.with_name(f".{os.getpid()}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def refuse_used_file(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists, and is never overwritten: choose another --out")
    require_writable(path.parent)


def refuse_used_folder(folder: Path) -> None:
    """Hidden files do not count: a killed run may have left its lock."""
    if (folder / DATABASE).exists():
        raise InputError(f"{folder} holds a run, which is never overwritten: choose another --out")
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} exists and is not an empty folder: choose another --out")
    require_writable(folder)


@contextmanager
def filling(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """A new or empty folder to write into."""
    path = Path(folder).expanduser()
    refuse_used_folder(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        yield path
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from error


def require_writable(folder: Path) -> None:
    home = next(path for path in [folder.absolute(), *folder.absolute().parents] if path.exists())
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise InputError(f"{home} is not a folder that can be written to: choose another --out")


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=indent), encoding="utf-8")


def slug(text: str) -> str:
    """Text that is safe as part of a file name on any system."""
    return re.sub("[^A-Za-z0-9]+", "-", text).strip("-")[:48]


def require_modest_expansion(path: Path, expanded: int) -> None:
    if expanded > max(_ALWAYS_ALLOWED, _MOST_EXPANSION * path.stat().st_size):
        raise InputError(
            f"{path} expands to {expanded / 2**30:,.1f} GiB, past the limit of 1 GiB or "
            f"{_MOST_EXPANSION} times its size: save it without compression"
        )


def require_modest_archive(path: Path) -> None:
    """A zip file's members are never read past the sizes that it declares."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            require_modest_expansion(path, sum(member.file_size for member in archive.infolist()))
