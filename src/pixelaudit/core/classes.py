"""A model's classes, and how people refer to them."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

from pixelaudit.core.errors import InputError


@dataclass(frozen=True)
class Classes:
    count: int
    names: tuple[str, ...] = ()
    aliases: tuple[tuple[str, ...], ...] = ()  # other spellings of each, such as WordNet ids

    def name(self, index: int) -> str:
        return self.names[index] if self.names else str(index)

    def index(self, text: int | str) -> int:
        """The class meant by a name, an alias or, if no class is called that, an index."""
        matches = self._lookup(str(text))
        if len(matches) > 1:
            raise InputError(f"{text!r} names several classes, {sorted(matches)}: use an index")
        if matches:
            return min(matches)
        if str(text).isdecimal():
            if int(text) < self.count:
                return int(text)
            raise InputError(f"there is no class {text}: they run from 0 to {self.count - 1}")
        close = get_close_matches(str(text), self.names, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        hint = hint if self.names else ", and has no class names (--classes gives them)"
        raise InputError(f"the model has no class {text!r}{hint}")

    def knows(self, name: str) -> bool:
        return len(self._lookup(name)) == 1

    def is_called(self, index: int, name: str) -> bool:
        return any(index in spellings.get(_plain(name), ()) for spellings in self._spellings)

    def _lookup(self, text: str) -> set[int]:
        by_name, by_alias = self._spellings
        return by_name.get(_plain(text)) or by_alias.get(_plain(text)) or set()

    @cached_property
    def _spellings(self) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
        by_name, by_alias = defaultdict(set), defaultdict(set)
        for index, name in enumerate(self.names):
            by_name[_plain(name)].add(index)
        for index, aliases in enumerate(self.aliases):
            for alias in aliases:
                by_alias[_plain(alias)].add(index)
        return by_name, by_alias


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)  # macOS stores é as two characters
    words = " ".join(text.replace("_", " ").casefold().split())
    return (words.lstrip("0") or "0") if words.isdecimal() else words
