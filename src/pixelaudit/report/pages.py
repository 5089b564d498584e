"""Writes a self-contained HTML page. All text is escaped, unless it is a figure made here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pixelaudit.core.files import replacing
from pixelaudit.core.text import escaped
from pixelaudit.report.privacy import without_places


def render(template: str, private: Sequence[str] = (), **values: Any) -> str:
    """`private` has the folders that must not be named, besides any that look like one."""

    def shown(value: Any) -> Any:
        if not isinstance(value, str) or isinstance(value, Markup):
            return value
        return escaped(without_places(value, private))

    environment = Environment(
        loader=PackageLoader("pixelaudit.report"),
        autoescape=True,
        finalize=shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**values)


def write_page(template: str, path: Path, **values: Any) -> None:
    page = render(template, **values)
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")
