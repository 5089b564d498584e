"""Keeps what came of each image under one attack, so that a reproduction goes on after a stop."""

import json
from dataclasses import asdict
from pathlib import Path

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.files import replacing, slug, write_json
from pixelaudit.core.png import encode_png, read_png
from pixelaudit.papers.forensics.cases import Case
from pixelaudit.papers.forensics.rows import Row
from pixelaudit.papers.reproduction import name_if_targeted


class Casebook:
    def __init__(self, folder: Path, row: Row, setup: str) -> None:
        name = f"{row.network}-{name_if_targeted(slug(str(row)), row.is_targeted)}-{setup}"
        self._path, self._pictures = folder / f"cases/{name}.json", folder / "pictures"
        stored = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        self.cases: dict[int, Case | None] = {int(i): c and Case(**c) for i, c in stored.items()}

    def add(self, index: int, case: Case | None, image: Pixels | None) -> None:
        """The first image is kept too, for the figures."""
        if image is not None and not any(self.cases.values()):
            with replacing(self._picture_of(index)) as draft:
                draft.write_bytes(encode_png(image))
        self.cases[index] = case
        write_json(self._path, {index: case and asdict(case) for index, case in self.cases.items()})

    def picture(self) -> tuple[int, Pixels] | None:
        """The first image's place, and what became of it."""
        index = next((index for index, case in self.cases.items() if case), None)
        return None if index is None else (index, read_png(self._picture_of(index)))

    def _picture_of(self, index: int) -> Path:
        return self._pictures / f"{self._path.stem}-of-{index}.png"
