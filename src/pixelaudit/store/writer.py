"""Adds outcomes to a run as they finish. Hold `sole_writer` while one is open."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.core.files import DATABASE, replacing, slug
from pixelaudit.core.outcome import Example, Outcome, Sample, Status
from pixelaudit.core.png import encode_png
from pixelaudit.core.upload import Upload
from pixelaudit.store import mending
from pixelaudit.store.migrations import migrate_resumable
from pixelaudit.store.schema import FORMAT_VERSION, PHOTOS, TABLES, AttackRecord, RunInfo

_SECONDS_FOR_READERS = 60
_MOST_LISTED_PIXELS = 8  # up to this many, a row lists them, so that no picture need be read


def create_run(folder: Path, info: RunInfo) -> None:
    """The file appears whole, so a reader or a resume never meets half a run."""
    with (
        _writing(folder),
        replacing(folder / DATABASE) as draft,
        closing(sqlite3.connect(draft)) as db,
        db,
    ):
        db.executescript(
            f"PRAGMA journal_mode = OFF; BEGIN; {TABLES} PRAGMA user_version = {FORMAT_VERSION};"
        )
        _set_info(db, asdict(info))


class RunWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._attack_ids: dict[str, int] = {}
        self._uploads: dict[str, Upload | None] = {}
        self._clean_paths: dict[int, str] = {}
        self._photo_paths: dict[int, str] = {}
        with _writing(folder):
            self._db = sqlite3.connect(folder / DATABASE, timeout=_SECONDS_FOR_READERS)
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")

    def begin(
        self, attacks: Sequence[AttackRecord], places: Mapping[int, int], **info: Any
    ) -> None:
        """Takes on the attacks that are new, and moves each stored image to its present place.

        Call it once a resume is accepted: a run in format 3 is migrated in the same transaction.
        """
        db = self._db
        with _writing(self._folder), db:
            db.execute("BEGIN IMMEDIATE")
            migrate_resumable(db)
            mending.forget_failures(db, self._folder)
            mending.renumber(db, places)
            for attack in attacks:
                self._insert("attacks", None, *attack.as_row(), or_ignore=True)
            _set_info(db, info)
        with _writing(self._folder):
            self._attack_ids = dict(db.execute("SELECT text, id FROM attacks"))
            records = [
                AttackRecord.from_row(*row[1:]) for row in db.execute("SELECT * FROM attacks")
            ]
            self._uploads = {record.text: record.upload for record in records}
            query = "SELECT sample, clean_path FROM examples UNION SELECT * FROM pictures"
            for sample, path in db.execute(query):
                (self._photo_paths if path.startswith(PHOTOS) else self._clean_paths)[sample] = path

    def add(self, outcomes: Iterable[Outcome], kept: Mapping[int, Pixels], **info: Any) -> None:
        """All or none. Pictures are written first, so no row ever points to a missing one."""
        with _writing(self._folder), self._db:
            for outcome in outcomes:
                sample = outcome.sample
                row = vars(sample) | {"details": json.dumps(dict(sample.details))}
                self._insert("samples", *row.values(), or_ignore=True)
                if sample.index in kept:
                    path = self._save_clean(sample, kept[sample.index])
                    self._insert("pictures", sample.index, path, or_ignore=True)
                self._add_outcome(outcome)
            _set_info(self._db, info)

    def finish(self) -> None:
        with _writing(self._folder), self._db:
            self._db.execute(
                "REPLACE INTO info SELECT 'seconds', json FROM info WHERE key = 'spent'"
            )

    def close(self) -> None:
        # Someone may be reading the run, or the disk be full: it is complete as it is.
        with closing(self._db), suppress(sqlite3.OperationalError):
            self._db.rollback()
            # Leaves one plain file, which opens from read-only media too.
            self._db.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE;")

    def _add_outcome(self, outcome: Outcome) -> None:
        key = self._attack_ids[outcome.attack], outcome.index
        if not self._make_room(key, outcome):
            return
        self._insert(
            "outcomes", *key, outcome.status.value, outcome.queries, outcome.gradients,
            outcome.target, outcome.margin, outcome.reason, json.dumps(outcome.history),
            json.dumps(dict(outcome.details)),
        )  # fmt: skip
        for rank, example in enumerate(outcome.examples):
            pixels, linf, l2 = example.size
            details = dict(example.details)
            if pixels <= _MOST_LISTED_PIXELS:
                details["pixels"] = [(c.row, c.column, *c.after) for c in example.changes]
            self._insert(
                "examples", *key, rank, example.prediction, example.confidence, pixels,
                *self._save(outcome, example), linf, l2, json.dumps(details),
            )  # fmt: skip

    def _make_room(self, key: tuple[int, int], outcome: Outcome) -> bool:
        """A later round replaces an outcome, unless that would lose its examples."""
        where = "WHERE (attack, sample) = (?, ?)"
        stored = self._db.execute(f"SELECT status FROM outcomes {where}", key).fetchone()
        if stored == (Status.FOOLED,) and not outcome.examples:
            return False
        for table in ("examples", "outcomes") if stored else ():
            self._db.execute(f"DELETE FROM {table} {where}", key)
        return True

    def _insert(self, table: str, *values: Any, or_ignore: bool = False) -> None:
        marks = ", ".join("?" * len(values))
        verb = "INSERT OR IGNORE" if or_ignore else "INSERT"
        self._db.execute(f"{verb} INTO {table} VALUES ({marks})", values)

    def _save(self, outcome: Outcome, example: Example) -> tuple[str, str]:
        attack = f"{self._attack_ids[outcome.attack]}-{slug(outcome.attack)}"
        stem = f"examples/{attack}/{_stem(outcome.sample)}-as-{example.prediction}"
        upload = self._uploads[outcome.attack]
        content = example.file or encode_png(example.image)
        path = self._new_file(stem, content, upload.suffix if upload else ".png")
        return path, self._save_clean(outcome.sample, example.clean, is_photo=upload is not None)

    def _save_clean(self, sample: Sample, clean: Pixels, is_photo: bool = False) -> str:
        folder, paths = (PHOTOS, self._photo_paths) if is_photo else ("clean", self._clean_paths)
        if sample.index not in paths:
            stem = f"{folder}/{_stem(sample)}"
            paths[sample.index] = self._new_file(stem, encode_png(clean), ".png")
        return paths[sample.index]

    def _new_file(self, stem: str, content: bytes, suffix: str) -> str:
        """No other file is ever replaced: it may be another image's, or the user's own."""
        names = (f"{stem}{'' if number == 1 else f'-{number}'}{suffix}" for number in count(1))
        name = next(name for name in names if _is_free_for(self._folder / name, content))
        path = self._folder / name
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True)
        path.write_bytes(content)
        return name


def _is_free_for(path: Path, content: bytes) -> bool:
    """Whether there is no file, or what a kill or a power cut left of this very picture."""
    if not os.path.lexists(path):
        return True
    is_plain = path.is_file() and not path.is_symlink()
    return is_plain and content.startswith(path.read_bytes().rstrip(b"\0"))


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot write to {folder} ({cause}). What it holds is intact, and the same command "
            "goes on from there"
        ) from error


def _set_info(db: sqlite3.Connection, values: Mapping[str, Any]) -> None:
    rows = [(key, json.dumps(value)) for key, value in values.items()]
    db.executemany("INSERT OR REPLACE INTO info VALUES (?, ?)", rows)


def _stem(sample: Sample) -> str:
    if sample.name == str(sample.index):
        return f"{sample.index:05}"
    return f"{sample.index:05}-{slug(PurePosixPath(sample.name).stem)}"
