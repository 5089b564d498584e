"""What both reproductions take, and what they end in."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from matplotlib.figure import Figure

import pixelaudit as pa
from pixelaudit.core.differences import differences
from pixelaudit.core.errors import InputError, require_choice
from pixelaudit.core.files import filling, write_json
from pixelaudit.report.figures import as_svg
from pixelaudit.report.pages import write_page
from pixelaudit.report.tables import Grid, as_text

Size = Literal["default", "full", "tiny"]
_CELLS = "Each of our figures has its 95% interval and its sample size in brackets."


@dataclass(frozen=True)
class Effort:
    size: Size
    scale: float

    def __post_init__(self) -> None:
        require_choice("size", self.size, Size)
        if not (isinstance(self.scale, int | float) and 0 < self.scale <= 10_000):
            raise InputError(f"scale must lie above 0 and up to 10,000, not {self.scale!r}")

    def in_words(self, seed: int) -> str:
        return f"Run at the {self.size} size, with scale {self.scale:g} and seed {seed}."

    def images(self, default: float, full: int) -> int:
        return math.ceil({"default": default, "full": full, "tiny": 2}[self.size] * self.scale)


@dataclass(frozen=True, repr=False)
class Reproduction:
    """Printing it gives the tables. `page` has them with the figures."""

    title: str
    notes: list[str]
    sections: list[Grid]
    figures: Mapping[str, Figure] = field(compare=False)
    page: Path

    def as_dict(self) -> dict[str, Any]:
        tables = [section._asdict() for section in self.sections]
        return {"title": self.title, "page": str(self.page), "notes": self.notes, "tables": tables}

    def text(self, width: int = 140) -> str:
        tables = [part for section in self.sections for part in (section, section.note) if part]
        return f"{as_text([self.title, *self.notes, *tables], width)}\nPage: {self.page}"

    def __repr__(self) -> str:
        return self.text()


def claim_folder(out: str | os.PathLike[str], job: Mapping[str, Any]) -> Path:
    """A new or empty folder, or one where the same job was begun."""
    mark = Path(out).expanduser() / "job.json"
    if not mark.exists():
        with filling(mark.parent):
            write_json(mark, job)
    elif changed := differences(json.loads(mark.read_bytes()), job):
        raise InputError(f"{mark.parent} was begun with {', '.join(changed)}: choose another --out")
    return mark.parent


def publish(
    folder: Path,
    title: str,
    notes: list[str],
    sections: Iterable[Grid],
    figures: Mapping[str, Figure],
) -> Reproduction:
    filled = [section for section in sections if section.rows]
    found = Reproduction(title, [*notes, _CELLS], filled, figures, folder / "index.html")
    svgs = {name: as_svg(figure) for name, figure in figures.items()}
    write_page("paper.html.jinja", found.page, **vars(found) | {"figures": svgs})
    write_json(folder / "tables.json", found.as_dict(), indent=1)
    return found


def load_or_hint(source: Any, option: str, device: str) -> pa.Model:
    try:
        return pa.load_model(source, device=device)
    except InputError as error:
        raise InputError(f"{error}; --{option} MODEL names a stand-in") from error


def name_if_targeted(name: str, is_targeted: bool) -> str:
    return f"{name}-targeted" if is_targeted else name


def labelled(role: str, model: pa.Model, genuine: str) -> str:
    """The paper's name for a network, or the model's own if it only stands in."""
    name = Path(model.name.split(":")[-1]).name.split(".")[0]
    return role if re.sub("[-_]", "", name.lower()) == genuine else f"{name} (stand-in for {role})"
