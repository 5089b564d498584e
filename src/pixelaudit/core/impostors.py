"""What a failed download leaves under a file's name."""

import re
from pathlib import Path

from pixelaudit.core.errors import InputError

_IMPOSTORS = {
    rb"\Z": "is empty: download or save it again",
    rb"version https://git-lfs": (
        "is a Git LFS pointer, and not the file that it points to: run git lfs pull"
    ),
    rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|!--)": (
        "is a web page, and not the file that the page offers: download the raw file"
    ),
}


def require_no_impostor(path: Path) -> None:
    if not path.is_file():  # a pipe can be read only once
        return
    with path.open("rb") as file:
        start = file.read(512)
    for pattern, problem in _IMPOSTORS.items():
        if re.match(pattern, start, re.IGNORECASE):
            raise InputError(f"{path} {problem}")
