"""Runs on disk: a SQLite file, and a PNG for each example. All SQL is here. Nothing is pickled."""

from pixelaudit.store.reader import RunReader
from pixelaudit.store.schema import AttackRecord, ExampleRecord, RunInfo

__all__ = ["AttackRecord", "ExampleRecord", "RunInfo", "RunReader"]
