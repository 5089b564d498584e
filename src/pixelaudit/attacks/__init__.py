"""The attacks, each a frozen object with the text form `name:key=value,...`."""

from difflib import get_close_matches

from pixelaudit.attacks.base import Attack
from pixelaudit.attacks.corners import Corners
from pixelaudit.attacks.de import DifferentialEvolution
from pixelaudit.attacks.lsa import LocalSearch
from pixelaudit.attacks.pixel import Pixel, PixelGrad
from pixelaudit.attacks.random import Random
from pixelaudit.attacks.sparse_rs import SparseRS
from pixelaudit.core.errors import InputError

__all__ = [
    "ATTACKS",
    "Attack",
    "Corners",
    "DifferentialEvolution",
    "LocalSearch",
    "Pixel",
    "PixelGrad",
    "Random",
    "SparseRS",
    "parse",
]

ATTACKS: dict[str, type[Attack]] = {
    attack.name: attack
    for attack in (Pixel, PixelGrad, DifferentialEvolution, Random, Corners, LocalSearch, SparseRS)
}


def parse(text: str | Attack) -> Attack:
    if isinstance(text, Attack):
        return text
    name, _, settings = (part.strip() for part in str(text).partition(":"))
    if name not in ATTACKS:
        close = get_close_matches(name.lower(), ATTACKS, n=1)
        hint = f"did you mean {close[0]!r}? " if close else ""
        raise InputError(f"unknown attack {name!r}: {hint}the attacks are {', '.join(ATTACKS)}")
    options: dict[str, str] = {}
    for setting in filter(str.strip, settings.split(",")):
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not (equals and value) or key in options:
            raise InputError(
                f"cannot read {text!r}: give each option once, as in {name}:pixels=3,queries=500"
            )
        options[key] = value
    return ATTACKS[name](**options)
