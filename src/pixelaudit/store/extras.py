"""Later measurements of a run, each a JSON file beside its database."""

import json
from pathlib import Path
from typing import Any

from pixelaudit.core.errors import InputError
from pixelaudit.core.files import replacing


def save_extra(folder: Path, name: str, content: Any) -> list[str]:
    """A folder that cannot be written to gives a note, not an error."""
    try:
        with replacing(folder / f"{name}.json") as draft:
            draft.write_text(json.dumps(content, indent=1), encoding="utf-8")
    except InputError as error:
        return [f"These figures could not be kept: {error}."]
    return []
