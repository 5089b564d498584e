"""Readies a stored run for more work."""

import os
import sqlite3
from collections.abc import Mapping
from pathlib import Path

_ENDS = {".png": b"IEND\xaeB`\x82", ".jpg": b"\xff\xd9"}
_NAMED_PICTURES = """
SELECT path FROM examples UNION SELECT clean_path FROM examples UNION SELECT path FROM pictures
"""
_SAMPLE_COLUMNS = {
    "samples": "id",
    "outcomes": "sample",
    "examples": "sample",
    "pictures": "sample",
}


def forget_failures(db: sqlite3.Connection, folder: Path) -> None:
    """Errors are tried again, as are outcomes whose pictures a power cut left unfinished."""
    lost = {path for (path,) in db.execute(_NAMED_PICTURES) if not _is_whole(folder / path)}
    if lost:
        rows = db.execute("SELECT attack, sample, path, clean_path FROM examples")
        keys = {row[:2] for row in rows if lost.intersection(row[2:])}
        for table in ("examples", "outcomes"):
            db.executemany(f"DELETE FROM {table} WHERE (attack, sample) = (?, ?)", keys)
        rows = db.execute("SELECT sample, path FROM pictures")
        samples = [(sample,) for sample, path in rows if path in lost]
        db.executemany("DELETE FROM pictures WHERE sample = ?", samples)
    db.execute("DELETE FROM outcomes WHERE status = 'error'")
    for table, column in (("samples", "id"), ("pictures", "sample")):
        db.execute(f"DELETE FROM {table} WHERE {column} NOT IN (SELECT sample FROM outcomes)")


def renumber(db: sqlite3.Connection, places: Mapping[int, int]) -> None:
    """By way of negative numbers, so that no two images share one on the way."""
    moves = [(old, new) for old, new in places.items() if old != new]
    if not moves:
        return
    db.execute("CREATE TEMP TABLE moves (old INTEGER PRIMARY KEY, new INTEGER)")
    db.executemany("INSERT INTO moves VALUES (?, ?)", moves)
    for table, column in _SAMPLE_COLUMNS.items():
        db.execute(
            f"UPDATE {table} SET {column} = -1 - (SELECT new FROM moves WHERE old = {column})"
            f" WHERE {column} IN (SELECT old FROM moves)"
        )
        db.execute(f"UPDATE {table} SET {column} = -1 - {column} WHERE {column} < 0")


def _is_whole(picture: Path) -> bool:
    end = _ENDS.get(picture.suffix, b"")
    try:
        with picture.open("rb") as file:
            file.seek(-len(end), os.SEEK_END)
            return file.read() == end
    except OSError:
        return False
