"""Limits on input, set well above real use."""

import zipfile
from pathlib import Path

from pixelaudit.core.errors import InputError

# Images and weights compress a few times. A file may expand to either of these.
_ALWAYS_ALLOWED, _MOST_EXPANSION = 2**30, 50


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
