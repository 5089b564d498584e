"""Brings an older run up to the present format, in memory. Its folder is never written to."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.core.threat import Norms

PictureAt = Callable[[str], Pixels]


def migrated(stored: sqlite3.Connection, version: int, picture: PictureAt) -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", check_same_thread=False)
    stored.backup(db)
    for step in _STEPS[version - 1 :]:
        step(db, picture)
    return db


def _add_norms(db: sqlite3.Connection, picture: PictureAt) -> None:
    db.executescript("""
        ALTER TABLE attacks ADD norm TEXT NOT NULL DEFAULT 'pixels';
        ALTER TABLE attacks ADD eps REAL;
        ALTER TABLE attacks ADD uses_gradients INTEGER NOT NULL DEFAULT 0;
        UPDATE attacks SET uses_gradients = text LIKE 'pixel-grad:%';
        ALTER TABLE examples ADD linf REAL;
        ALTER TABLE examples ADD l2 REAL;
        CREATE TABLE pictures (sample INTEGER PRIMARY KEY, path TEXT NOT NULL);
    """)
    for row, *paths in db.execute("SELECT rowid, clean_path, path FROM examples").fetchall():
        with suppress(InputError):  # the figures of a run do not need its pictures
            _, linf, l2 = Norms.between(*map(picture, paths))
            db.execute("UPDATE examples SET linf = ?, l2 = ? WHERE rowid = ?", (linf, l2, row))


def _add_identity(db: sqlite3.Connection, picture: PictureAt) -> None:
    """Its weights are unknown, so its identity stays empty and it cannot be resumed."""
    db.execute(
        "INSERT INTO info SELECT 'spent', json FROM info WHERE key = 'seconds' AND json != 'null'"
    )
    db.commit()


_STEPS = (_add_norms, _add_identity)
