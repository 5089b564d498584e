"""What both reproductions take, and what they end in."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from matplotlib.figure import Figure

from pixelaudit.core.errors import InputError, require_choice
from pixelaudit.core.files import replacing
from pixelaudit.models import Model, load_model
from pixelaudit.report.figures import as_svg
from pixelaudit.report.pages import write_page
from pixelaudit.report.tables import Grid, as_text
from pixelaudit.store import filling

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

    def images(self, default: float, full: int) -> int:
        return math.ceil({"default": default, "full": full, "tiny": 2}[self.size] * self.scale)


class Section(NamedTuple):
    grid: Grid
    note: str = ""


@dataclass(frozen=True, repr=False)
class Reproduction:
    """Printing it gives the tables. `page` has them with the figures."""

    title: str
    notes: list[str]
    sections: list[Section]
    figures: Mapping[str, Figure] = field(compare=False)
    page: Path

    def as_dict(self) -> dict[str, Any]:
        tables = [section.grid._asdict() | {"note": section.note} for section in self.sections]
        return {"title": self.title, "page": str(self.page), "notes": self.notes, "tables": tables}

    def text(self, width: int = 140) -> str:
        tables = [part for section in self.sections for part in section if part]
        return f"{as_text([self.title, *self.notes, *tables], width)}\nPage: {self.page}"

    def __repr__(self) -> str:
        return self.text()


def claim_folder(out: str | os.PathLike[str], paper: str) -> Path:
    """A new or empty folder, or one where this reproduction was begun."""
    mark = Path(out).expanduser() / f"{paper}.json"
    if not mark.exists():
        with filling(mark.parent):
            mark.write_text("{}", encoding="utf-8")
    return mark


def publish(
    mark: Path,
    title: str,
    notes: list[str],
    sections: Iterable[Section],
    figures: Mapping[str, Figure],
) -> Reproduction:
    filled = [section for section in sections if section.grid.rows]
    found = Reproduction(title, [*notes, _CELLS], filled, figures, mark.with_name("index.html"))
    svgs = {name: as_svg(figure) for name, figure in figures.items()}
    write_page("paper.html.jinja", found.page, **vars(found) | {"figures": svgs})
    with replacing(mark) as draft:
        draft.write_text(json.dumps(found.as_dict(), indent=1), encoding="utf-8")
    return found


def load_or_hint(source: Any, option: str, device: str) -> Model:
    try:
        return load_model(source, device=device)
    except InputError as error:
        raise InputError(f"{error}; --{option} MODEL names a stand-in") from error


def labelled(role: str, model: Model, genuine: str) -> str:
    """The paper's name for a network, or the model's own if it only stands in."""
    is_genuine = genuine in model.name.lower().replace("-", "").replace("_", "")
    return (
        role if is_genuine else f"{model.name.split(':')[-1].split('.')[0]} (stand-in for {role})"
    )
