"""Writes a self-contained HTML page. All text is escaped, unless it is a figure made here."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pixelaudit.core.files import replacing


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("pixelaudit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**values)


def write_page(template: str, path: Path, **values: Any) -> None:
    page = render(template, **values)
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")
