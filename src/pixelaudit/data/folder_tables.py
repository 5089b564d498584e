"""Which table labels a folder's images, and whether one would go unused."""

import re
from pathlib import Path, PurePosixPath

from pixelaudit.core.errors import InputError
from pixelaudit.data.columns import is_never_labels, means_labels
from pixelaudit.data.json_table import JSON_SUFFIXES
from pixelaudit.data.label_table import (
    SPREADSHEETS,
    LabelTable,
    NoLabelsError,
    read_label_table,
)
from pixelaudit.data.listing import Listing

_LABELS = ("labels.csv", "labels.tsv")
_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *SPREADSHEETS, ".txt")
_MOST_TABLES, _CHARACTERS_READ = 20, 2**20


def find_table(root: Path, listing: Listing, labels: str | None) -> LabelTable | None:
    path, column = (None, None) if labels is None else _table_and_column(labels)
    if path is not None:
        return read_label_table(path, listing.images, column)
    own = _named(listing, _LABELS) or _named(listing, _METADATA)
    if len(own) > 1:
        raise InputError(f"{root} has {' and '.join(own)}: say which to use (--labels)")
    if not own and column is not None:
        raise InputError(f"{column} does not exist, and {root} has no table with such a column")
    if not own:
        return None
    if column is not None or own[0].lower() in _LABELS:
        return read_label_table(root / own[0], listing.images, column)
    if _has_class_folders(listing) and not _heads_labels(root / own[0]):
        return None
    try:
        return read_label_table(root / own[0], listing.images, may_lack_labels=True)
    except NoLabelsError:  # metadata may be only captions or sizes
        return None


def require_no_unused_table(root: Path, listing: Listing) -> None:
    """Going on without labels that are there would change the result."""
    if _has_class_folders(listing):
        return
    stems = {file.rpartition(".")[0] for file in listing.images}
    tables = [
        root / file
        for suffix in _TABLE_SUFFIXES
        for file in listing.others
        # A file named after an image describes that image alone.
        if file.lower().endswith(suffix) and file.rpartition(".")[0] not in stems
    ]
    for path in tables[:_MOST_TABLES]:
        if _would_label(path, listing.images):
            step = "save it as CSV, and give" if path.suffix.lower() in SPREADSHEETS else "give"
            raise InputError(
                f"{path} may hold the images' labels: {step} it with --labels, "
                "or move it out of the folder"
            )


def _table_and_column(labels: str) -> tuple[Path | None, str | None]:
    table, _, column = labels.rpartition(":")
    if (path := Path(labels).expanduser()).is_file():
        return path, None
    if table.lower().endswith(_TABLE_SUFFIXES) or Path(table).expanduser().is_file():
        return Path(table).expanduser(), column
    return (path, None) if labels.lower().endswith(_TABLE_SUFFIXES) else (None, labels)


def _named(listing: Listing, names: tuple[str, ...]) -> list[str]:
    return [file for file in listing.others if file.lower() in names]


def _has_class_folders(listing: Listing) -> bool:
    return len({file.partition("/")[0] for file in listing.images if "/" in file}) > 1


def _start_of(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(_CHARACTERS_READ)


def _heads_labels(path: Path) -> bool:
    return any(map(means_labels, re.split(r"[,;:\t|]", _start_of(path).partition("\n")[0])))


def _would_label(path: Path, images: list[str]) -> bool:
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES:
        text = _start_of(path)
        names = {PurePosixPath(image).name for image in images}
        mentioned = {PurePosixPath(word).name for word in re.findall(r'"([^"]*)"', text)}
        keys = re.findall(r'"([^"]*)"\s*:', text)
        return bool(names & mentioned) and not (keys and all(map(is_never_labels, keys)))
    if suffix in SPREADSHEETS:
        return True
    try:
        read_label_table(path, images, may_lack_labels=True)
    except NoLabelsError:
        return False
    except InputError:
        return suffix != ".txt"  # prose may mention an image
    return True
