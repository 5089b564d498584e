"""Which column of a table, a Parquet file or a dict holds the labels."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from pixelaudit.core.errors import InputError

# Headings that mean labels, the plainest first. A target may be an attack's, and y a coordinate.
_CLEAR, _WEAK = ("label", "class", "category", "wnid", "synset"), ("target", "y")
_LABEL_LIKE = re.compile(
    r"label|class|categor|target|truth|diagnos|wnid|synset"
    r"|\b(gt|true|actual|correct|gold|cls|lbl|dx|y|species|breed|grade|annotation|answer)\b"
)
_NEVER = re.compile(
    r"((im(age|g)|sample|row) ?)?(id|idx|index|width|height|size|url)|.*(path|file).*|image ?name"
    r"|unnamed \d+|text|caption|prompt|description|split|fold|licen[cs]e|"
)
_ASIDE = re.compile(
    r"\b(id|idx|index|uu?id|hash|md5|sha\d*|k?fold|split|set|subset|usage|train|test|valid|"
    r"[xy] ?(\d|min|max)|[xzwh]|b?box|left|top|right|bottom|width|height|size|area|"
    r"date|time|timestamp|year|source|site|hospital|camera|device|url|licen[cs]e|author|"
    r"photographer|annotator|patient|age|sex|gender|notes?|comments?|remarks?|weight|mask|meta(data)?)\b"
)
_MODELS_OWN = re.compile(r"\b(pred|predicted|predictions?|conf|confidence|scores?|prob\w*)\b")


def label_column(
    source: str,
    headings: Sequence[str],
    values: Callable[[int], Sequence[Any]],
    stated: str | None,
    option: str = "--labels COLUMN",
) -> int | None:
    """The labels' place among `headings`, which leave out the images' own column.

    It is None if no column could hold labels. `values` gives a column's values by its place.
    """
    words, listed = list(map(_words, headings)), ", ".join(filter(None, headings))
    if stated is not None:
        places = [place for place, heading in enumerate(headings) if heading == stated]
        places = places or [place for place, own in enumerate(words) if own == _words(stated)]
        if len(places) != 1:
            raise InputError(f"{source} has no single column {stated!r}; it has {listed}")
        return places[0]
    if "x" in words:
        words = ["x" if own == "y" else own for own in words]  # both are coordinates
    ranks = {place: rank for place, own in enumerate(words) if (rank := _rank(own)) is not None}
    if not ranks and all(map(is_never_labels, headings)):
        return None
    best = [place for place, rank in ranks.items() if rank == min(ranks.values())]
    if len(best) != 1:
        raise InputError(f"{source} has the columns {listed}: say which has the labels ({option})")
    [chosen] = best
    for other in range(len(words)):
        if other != chosen and _is_rival(words, values, chosen, other):
            raise InputError(
                f"the labels in {source} could be {headings[chosen]!r} or {headings[other]!r}: "
                f"say which ({option})"
            )
    return chosen


def means_labels(heading: str) -> bool:
    return _rank(_words(heading)) is not None


def is_never_labels(heading: str) -> bool:
    return bool(_NEVER.fullmatch(_words(heading)))


def is_aside(heading: str) -> bool:
    """Whether it is plainly about something else than classes, such as a fold or a patient."""
    return is_never_labels(heading) or bool(_ASIDE.search(_words(heading)))


def _words(heading: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", heading))).lower()


def _rank(words: str) -> int | None:
    patterns = [
        pattern
        for word in (*_CLEAR, *_WEAK)
        for pattern in (f"{word}s?", f"(true ?)?{word} ?(id|idx|index|name)?")
    ]
    return next((rank for rank, own in enumerate(patterns) if re.fullmatch(own, words)), None)


def _is_rival(
    words: Sequence[str], values: Callable[[int], Sequence[Any]], chosen: int, other: int
) -> bool:
    own, theirs = words[chosen], words[other]
    if _MODELS_OWN.search(theirs) or _NEVER.fullmatch(theirs):
        return False
    if own.startswith("true") and theirs.startswith("target"):
        return False  # an attack's target, beside the true class
    is_weak = not any(word in own for word in _CLEAR)
    is_label_like = _LABEL_LIKE.search(re.sub(r"\by (\d|min|max)\b", "", theirs))
    if not is_label_like and (not is_weak or _ASIDE.search(theirs)):
        return False
    ours, others = (list(map(str, values(place))) for place in (chosen, other))
    if not is_label_like and any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) for cell in others):
        return False  # a measurement
    if is_weak and not theirs.startswith(own):
        return ours != others  # "the next class" as a target is one-to-one with the true class
    return not len(set(ours)) == len(set(others)) == len(set(zip(ours, others, strict=True)))
