"""Runs on disk: a SQLite file, and a PNG for each example. Nothing is pickled."""

from pixelaudit.store.extras import save_extra
from pixelaudit.store.folder import filling, refuse_used_folder
from pixelaudit.store.reader import RunReader
from pixelaudit.store.schema import AttackRecord, RunInfo

__all__ = ["AttackRecord", "RunInfo", "RunReader", "filling", "refuse_used_folder", "save_extra"]
