"""A page is sent on to others, so it says what a file is called and not where it is."""

import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from pixelaudit.store import RunReader

_NAME = r"""[^\s/\\'"()<>|]+"""
_LEAVES_FOLDER = re.compile(r"(?:[A-Za-z]:|~[^/\\]*|\.\.)?[/\\]")
_URL = re.compile(r"""https?://[^\s'"]*?(?:/v2/models/([^\s/'"]+)[^\s'"]*|(?=[\s'"]|$))""")
_QUOTED = re.compile(r"""(?<=')(?:[A-Za-z]:|~|\.\.)?[/\\][^']*[/\\](?=[^'/\\]+')""")
_FOLDERS = re.compile(
    rf"(?<![\w./\\)*<])(?:(?:~\w*|\.\.)?/+(?:{_NAME}/+)*|[A-Za-z]:[/\\]+(?:{_NAME}[/\\]+)*)(?={_NAME})"
)
_PLACEHOLDER = "http://HOST:PORT/v2/models/"


def private_paths(run: RunReader, others: Iterable[str]) -> list[str]:
    """The folders that the run's arguments name, longest first. They may have spaces in them."""
    info = run.info
    texts = [info.model, info.data, *info.arguments.values(), *info.model_source.values()]
    texts += [*info.arguments.get("model", {}).values(), *info.model_settings.values(), *others]
    paths = [re.sub("^hf:", "", text) for text in texts if isinstance(text, str)]
    paths += [str(run.folder), str(Path.cwd() / "file"), str(Path.home() / "file")]
    folders = {_folder_of(path) for path in paths if _LEAVES_FOLDER.match(path)}
    return sorted((folder for folder in folders if len(folder) > 1), key=len, reverse=True)


def _folder_of(path: str) -> str:
    path = path.rstrip("/\\")
    return path.removesuffix(PureWindowsPath(path).name)


def without_places(text: str, private: Iterable[str]) -> str:
    """Each path is cut to its base name, and each URL to its model's name."""
    if "/" not in text and "\\" not in text:
        return text
    before, placeholder, after = text.partition(_PLACEHOLDER)
    if placeholder:
        return without_places(before, private) + placeholder + without_places(after, private)
    text = _URL.sub(lambda url: url[1] or "a server", text)
    for folder in private:
        text = re.sub(rf"(?<![\w./]){re.escape(folder)}", "/", text)
    return _FOLDERS.sub("", _QUOTED.sub("", text))
