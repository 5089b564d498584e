"""Creates a run folder and adds outcomes to it as they finish."""

import json
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple
from pathlib import Path, PurePosixPath
from typing import Any

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.core.outcome import Example, Outcome, Sample
from pixelaudit.store.png import write_png
from pixelaudit.store.schema import DATABASE, FORMAT_VERSION, TABLES, AttackRecord, RunInfo


def refuse_used_folder(folder: Path) -> None:
    if (folder / DATABASE).exists():
        raise InputError(
            f"{folder} already holds a run, which is never overwritten: choose another --out"
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder: choose another --out")
    home = next(path for path in [folder.absolute(), *folder.absolute().parents] if path.exists())
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise InputError(f"{home} is not a folder that can be written to: choose another --out")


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


class RunWriter:
    def __init__(self, folder: Path, info: RunInfo, attacks: Sequence[AttackRecord]) -> None:
        self._folder = folder
        self._attack_ids = {attack.text: number for number, attack in enumerate(attacks, start=1)}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / DATABASE).touch(exist_ok=False)  # of two runs started at once, one fails
        except OSError as error:
            raise InputError(f"cannot start a run in {folder}: {error.strerror}") from error
        self._db = sqlite3.connect(folder / DATABASE)
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        self._db.executescript(f"BEGIN; {TABLES} PRAGMA user_version = {FORMAT_VERSION};")
        for attack in attacks:
            self._insert("attacks", self._attack_ids[attack.text], *astuple(attack))
        self.set_info(**asdict(info))

    def set_info(self, **values: Any) -> None:
        with self._db:
            rows = [(key, json.dumps(value)) for key, value in values.items()]
            self._db.executemany("INSERT OR REPLACE INTO info VALUES (?, ?)", rows)

    def add(self, outcomes: Iterable[Outcome]) -> None:
        """All or none. Pictures are written first, so no row ever points to a missing one."""
        with self._db:
            for outcome in outcomes:
                sample = astuple(outcome.sample)
                self._db.execute("INSERT OR IGNORE INTO samples VALUES (?, ?, ?, ?, ?, ?)", sample)
                key = self._attack_ids[outcome.attack], outcome.index
                self._insert(
                    "outcomes",
                    *key,
                    outcome.status.value,
                    outcome.queries,
                    outcome.gradients,
                    outcome.target,
                    outcome.margin,
                    outcome.reason,
                    json.dumps(outcome.history),
                )
                for rank, example in enumerate(outcome.examples):
                    pixels, linf, l2 = example.size
                    facts = example.prediction, example.confidence, pixels
                    paths = self._save(outcome, example)
                    self._insert("examples", *key, rank, *facts, *paths, linf, l2)

    def keep_clean(self, sample: Sample, clean: Pixels) -> None:
        """Its row is committed with the next outcomes."""
        self._insert("pictures", sample.index, self._save_clean(sample, clean))

    def close(self) -> None:
        try:
            self._db.rollback()
            # Leaves one plain file, which opens from read-only media too.
            self._db.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE;")
        except sqlite3.OperationalError:
            pass  # someone is reading the run; it is complete as it is
        finally:
            self._db.close()

    def _insert(self, table: str, *values: Any) -> None:
        self._db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values))})", values)

    def _save(self, outcome: Outcome, example: Example) -> tuple[str, str]:
        attack = f"{self._attack_ids[outcome.attack]}-{slug(outcome.attack)}"
        path = f"examples/{attack}/{_stem(outcome.sample)}-as-{example.prediction}.png"
        write_png(self._folder / path, example.image)
        return path, self._save_clean(outcome.sample, example.clean)

    def _save_clean(self, sample: Sample, clean: Pixels) -> str:
        path = f"clean/{_stem(sample)}.png"
        if not (self._folder / path).exists():
            write_png(self._folder / path, clean)
        return path


def _stem(sample: Sample) -> str:
    has_name = sample.name != str(sample.index)
    return f"{sample.index:05}" + f"-{slug(PurePosixPath(sample.name).stem)}" * has_name


def slug(text: str) -> str:
    """Text that is safe as part of a file name on any system."""
    return re.sub("[^A-Za-z0-9]+", "-", text).strip("-")[:48]
