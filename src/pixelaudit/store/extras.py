"""Later measurements of a run, each a JSON file beside its database."""

import json
import os
from pathlib import Path
from typing import Any


def save_extra(folder: Path, name: str, content: Any) -> list[str]:
    """Whole or not at all. A folder that cannot be written to gives a note, not an error."""
    draft = folder / f".{name}-{os.getpid()}.json"
    try:
        draft.write_text(json.dumps(content, indent=1), encoding="utf-8")
        draft.replace(folder / f"{name}.json")
    except OSError as error:
        return [f"These figures could not be kept in {folder}: {error.strerror}."]
    return []
