"""Text for people to read. Users' own is made safe to show."""

import re

# Control codes but for the line feed, the marks that reorder a line, and halves of characters.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """One line, in which a control character is spelt out as Python would write it."""
    return escaped_lines(text).replace("\n", "\\n")


def escaped_lines(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def counted(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """In one round unit, as befits an estimate."""
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(max(round(seconds), 1), "second")
