"""Text files in the encodings that editors and spreadsheets save."""

from pathlib import Path

from charset_normalizer import from_bytes


def read_text(path: Path) -> str | None:
    """None if it is not text."""
    decoded = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    return None if decoded is None else str(decoded)
