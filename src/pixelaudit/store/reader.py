"""Reads a run folder, finished or not."""

import copy
import json
import sqlite3
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import MALFORMED, InputError, as_input_error
from pixelaudit.core.files import DATABASE, write_json
from pixelaudit.core.outcome import Example, Outcome, Sample, Status
from pixelaudit.core.png import read_png
from pixelaudit.core.threat import Norms
from pixelaudit.core.upload import Upload, decode
from pixelaudit.store.migrations import migrated_copy
from pixelaudit.store.schema import FORMAT_VERSION, PHOTOS, AttackRecord, ExampleRecord, RunInfo

Revived = TypeVar("Revived")

_OUTCOMES = """
SELECT s.*, a.text, o.status, o.queries, o.gradients, o.target, o.margin, o.reason, o.history,
    o.details, e.prediction, e.confidence, e.pixels, e.linf, e.l2, e.path, e.clean_path, e.details
FROM outcomes o JOIN samples s ON s.id = o.sample JOIN attacks a ON a.id = o.attack
    LEFT JOIN examples e USING (attack, sample)
WHERE {}
ORDER BY o.attack, o.sample, e.rank
"""
_EXAMPLES = """
SELECT sample, label, digest, e.prediction, e.confidence, path, clean_path
FROM examples e JOIN samples s ON s.id = sample JOIN attacks a ON a.id = attack
"""
_IS_INPUT = f"clean_path NOT LIKE '{PHOTOS}/%'"


class RunReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        if not (folder / DATABASE).is_file():
            raise InputError(f"{folder} is not a run: it has no {DATABASE}")
        self._migrated: sqlite3.Connection | None = None
        self._snapshot: sqlite3.Connection | None = None
        [(version,)] = self.rows("PRAGMA user_version")
        if not 1 <= version <= FORMAT_VERSION:
            problem = "needs a newer pixelaudit" if version > FORMAT_VERSION else "is not a run"
            raise InputError(f"{folder} {problem}: its format is {version}, not {FORMAT_VERSION}")
        if version < FORMAT_VERSION:
            self._read_info()
            with self._database() as stored:
                self._migrated = migrated_copy(stored, self.picture)
            weakref.finalize(self, self._migrated.close)
        self._read_heading()

    def _read_info(self) -> None:
        rows = list(self.rows("SELECT * FROM info"))
        with self._parsing():
            self.info = RunInfo(**{key: json.loads(text) for key, text in rows})

    def _read_heading(self) -> None:
        self._read_info()
        rows = list(self.rows("SELECT * FROM attacks"))
        with self._parsing():
            self.attacks = [AttackRecord.from_row(*row[1:]) for row in rows]

    @property
    def uploads(self) -> list[Upload]:
        """The kinds of file that its attacks make."""
        return list(dict.fromkeys(attack.upload for attack in self.attacks if attack.upload))

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        with as_input_error(f"cannot read {self.folder / DATABASE}", *MALFORMED):
            yield

    @contextmanager
    def snapshot(self) -> Iterator["RunReader"]:
        """A reader that sees the run as it is now, whatever is written meanwhile."""
        if self._migrated is not None or self._snapshot is not None:
            yield self
            return
        with self._database() as db:
            db.execute("BEGIN")
            still = copy.copy(self)
            still._snapshot = db
            still._read_heading()
            self.info, self.attacks = still.info, still.attacks
            yield still

    def rows(self, query: str, *parameters: Any) -> Iterator[tuple[Any, ...]]:
        """For the store's own modules: no SQL is written outside it."""
        with self._database() as db:
            yield from db.execute(query, parameters)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        # A writer that is killed as it opens or closes leaves a journal, to be rolled back.
        mode = "rw" if (self.folder / f"{DATABASE}-journal").exists() else "ro"
        address = f"{(self.folder / DATABASE).as_uri()}?mode={mode}"
        try:
            if held := self._migrated or self._snapshot:
                yield held
                return
            with closing(sqlite3.connect(address, uri=True)) as db:
                yield db
        except sqlite3.DatabaseError as error:
            raise InputError(f"cannot read {self.folder / DATABASE}: {error}") from error

    def outcomes(
        self, attack: str | None = None, index: int | None = None, rank: int | None = None
    ) -> Iterator[Outcome]:
        """For each attack, in input order. Pictures are read as the iteration reaches them.

        Each argument narrows them: to one attack, one image, and one of an outcome's examples.
        """
        tests = {"a.text = ?": attack, "s.id = ?": index, "e.rank = ?": rank}
        wanted = {test: value for test, value in tests.items() if value is not None}
        query = _OUTCOMES.format(" AND ".join(wanted) or "1")
        for head, rows in groupby(self.rows(query, *wanted.values()), key=lambda row: row[:-8]):
            text, status, *figures, history, details = head[7:]
            examples = tuple(self._example(*row[-8:]) for row in rows if row[-1] is not None)
            with self._parsing():  # a later version may have more statuses
                status, history = Status(status), tuple(json.loads(history))
            queries, gradients, target, margin, reason = figures
            yield Outcome(
                _sample(*head[:7]), text, status, queries, gradients, target, margin, reason,
                examples, history, json.loads(details),
            )  # fmt: skip

    def samples(self) -> Iterator[Sample]:
        """The images that the model has answered, in input order."""
        rows = self.rows("SELECT * FROM samples WHERE digest IS NOT NULL ORDER BY id")
        return (_sample(*row) for row in rows)

    def examples(self, attack: str, *, every_target: bool = False) -> list[ExampleRecord]:
        """In input order: the first of each image, or with `every_target` all."""
        query = f"{_EXAMPLES} WHERE text = ? AND (? OR rank = 0) ORDER BY sample, rank"
        return [ExampleRecord(*row) for row in self.rows(query, attack, every_target)]

    def most_confident_examples(self, limit: int) -> list[ExampleRecord]:
        """Of those at the model's input."""
        rows = self.rows(f"{_EXAMPLES} WHERE {_IS_INPUT} ORDER BY e.confidence DESC LIMIT ?", limit)
        return [ExampleRecord(*row) for row in rows]

    def kept_pictures(self) -> dict[int, str]:
        """The paths of the run's random sample of clean images, by image."""
        return dict(self.rows("SELECT * FROM pictures"))

    def some_clean_images(self, limit: int) -> list[Pixels]:
        behind_examples = f"SELECT clean_path FROM examples WHERE {_IS_INPUT}"
        query = f"SELECT path FROM pictures UNION {behind_examples} LIMIT ?"
        return [self.picture(path) for (path,) in list(self.rows(query, limit))]

    def count_outcomes(self, status: Status) -> int:
        [(count,)] = self.rows("SELECT count(*) FROM outcomes WHERE status = ?", status.value)
        return int(count)

    def samples_of(self, attack: str) -> list[int]:
        """The images that have an outcome of it."""
        query = "SELECT sample FROM outcomes JOIN attacks ON id = attack WHERE text = ?"
        return [sample for (sample,) in self.rows(query, attack)]

    def attacks_called(self, name: object) -> list[str]:
        """The run's attack with this text form; failing that, all with this name."""
        texts = [record.text for record in self.attacks]
        return [str(name)] if str(name) in texts else [t for t in texts if t.split(":")[0] == name]

    def errors(self, limit: int) -> list[tuple[str, str]]:
        """The names of the first images that ended in an error, each with the reason."""
        query = (
            "SELECT name, reason FROM outcomes JOIN samples ON id = sample"
            " WHERE status = 'error' GROUP BY sample LIMIT ?"
        )
        return list(self.rows(query, limit))

    def file(self, path: str) -> Path:
        """A file that the store names. A run from someone else cannot point outside itself."""
        file = (self.folder / path).resolve()
        if not file.is_relative_to(self.folder) or not file.is_file():
            raise InputError(f"{self.folder} lacks its file {path}")
        return file

    def extra(self, name: str, revive: Callable[[Any], Revived]) -> Revived | None:
        """A later measurement that was kept with the run, if there is one."""
        path = self.folder / f"{name}.json"
        with as_input_error(f"cannot read {path}", *MALFORMED, advice="delete it"):
            return revive(json.loads(path.read_bytes())) if path.exists() else None

    def save_extra(self, name: str, content: Any) -> list[str]:
        """A folder that cannot be written to gives a note, not an error."""
        try:
            write_json(self.folder / f"{name}.json", content, indent=1)
        except InputError as error:
            return [f"These figures could not be kept: {error}."]
        return []

    def picture(self, path: str) -> Pixels:
        # Pillow has many kinds of error for a damaged file.
        with as_input_error(f"cannot read {self.folder / path}", Exception):
            pixels = read_png(self.file(path))
        if pixels.dtype != "uint8" or list(pixels.shape) != self.info.size:
            size = "x".join(map(str, self.info.size))
            raise InputError(f"{self.folder / path} is not the {size} picture that the run wrote")
        return pixels

    def photo(self, path: str) -> Pixels:
        """A file example, or the clean photo behind it."""
        with as_input_error(f"cannot read {self.folder / path}", Exception):
            return decode(self.file(path).read_bytes())

    def picture_if_whole(self, path: str) -> Pixels | None:
        try:
            return self.picture(path)
        except InputError:
            return None

    def _example(self, prediction: int, confidence: float, *rest: Any) -> Example:
        *norms, path, clean_path, details = rest
        is_file = clean_path.startswith(PHOTOS)
        image, clean = map(self.photo if is_file else self.picture, (path, clean_path))
        if (image.shape, image.dtype) != (clean.shape, clean.dtype):
            raise InputError(f"{self.folder / path} is not the file that the run wrote")
        file = self.file(path).read_bytes() if is_file else None
        size = Norms(*norms)
        return Example(prediction, confidence, size, image, clean, path, json.loads(details), file)


def _sample(*row: Any) -> Sample:
    index, name, label, prediction, confidence, digest, details = row
    return Sample(index, name, label, prediction, confidence, digest, json.loads(details))
