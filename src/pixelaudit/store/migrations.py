"""Brings an older run up to the present format."""

import sqlite3
from collections.abc import Callable
from contextlib import suppress

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.core.threat import Norms, threat_model
from pixelaudit.store.schema import ATTACKS_TABLE, DETAILS, AttackRecord

PictureAt = Callable[[str], Pixels]


def migrated_copy(stored: sqlite3.Connection, picture: PictureAt) -> sqlite3.Connection:
    """In memory, so that reading a run never writes to its folder."""
    db = sqlite3.connect(":memory:", check_same_thread=False)
    stored.backup(db)
    with db:
        if _version(db) < 2:
            _add_norms(db, picture)
        if _version(db) < 3:
            # Its weights are unknown, so its identity stays empty and it cannot be resumed.
            db.execute(
                "INSERT INTO info SELECT 'spent', json FROM info"
                " WHERE key = 'seconds' AND json != 'null'"
            )
        migrate_resumable(db)
    return db


def migrate_resumable(db: sqlite3.Connection) -> None:
    """From format 3, the oldest that can be resumed. It stays within the caller's transaction."""
    if _version(db) >= 4:
        return
    attacks = db.execute("SELECT * FROM attacks").fetchall()
    db.execute("DROP TABLE attacks")
    db.execute(ATTACKS_TABLE)
    for number, text, pixels, target, queries, evaluator, norm, eps, uses_gradients in attacks:
        threat = threat_model(norm, pixels if norm == "pixels" else eps)
        record = AttackRecord(
            text, threat, {"target": target}, "gradients" if uses_gradients else "scores",
            queries, evaluator,
        )  # fmt: skip
        db.execute("INSERT INTO attacks VALUES (?, ?, ?, ?, ?, ?, ?)", (number, *record.as_row()))
    for table in ("samples", "outcomes", "examples"):
        db.execute(f"ALTER TABLE {table} ADD {DETAILS}")
    db.execute("PRAGMA user_version = 4")


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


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
