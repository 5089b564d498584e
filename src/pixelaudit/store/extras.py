"""Later measurements of a run, each a JSON file beside its database."""

from pathlib import Path
from typing import Any

from pixelaudit.core.errors import InputError
from pixelaudit.core.files import write_json


def save_extra(folder: Path, name: str, content: Any) -> list[str]:
    """A folder that cannot be written to gives a note, not an error."""
    try:
        write_json(folder / f"{name}.json", content, indent=1)
    except InputError as error:
        return [f"These figures could not be kept: {error}."]
    return []
