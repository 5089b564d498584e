"""The attacks, each a frozen object with the text form `name:key=value,...`."""

from difflib import get_close_matches
from itertools import product

from pixelaudit.attacks.base import Attack
from pixelaudit.attacks.corners import Corners
from pixelaudit.attacks.de import DifferentialEvolution
from pixelaudit.attacks.faint.apgd import APGD
from pixelaudit.attacks.faint.cw import CarliniL2, CarliniLinf
from pixelaudit.attacks.faint.min_l2 import MinL2
from pixelaudit.attacks.faint.pgd import FGSM, PGD
from pixelaudit.attacks.faint.square import Square
from pixelaudit.attacks.lsa import LocalSearch
from pixelaudit.attacks.pixel import Pixel, PixelGrad
from pixelaudit.attacks.random import Random
from pixelaudit.attacks.sparse_rs import SparseRS
from pixelaudit.core.errors import InputError

__all__ = [
    "APGD",
    "ATTACKS",
    "FGSM",
    "PGD",
    "Attack",
    "CarliniL2",
    "CarliniLinf",
    "Corners",
    "DifferentialEvolution",
    "LocalSearch",
    "MinL2",
    "Pixel",
    "PixelGrad",
    "Random",
    "SparseRS",
    "Square",
    "parse",
    "parse_all",
]

ATTACKS: dict[str, type[Attack]] = {
    attack.name: attack
    for attack in (
        *(Pixel, PixelGrad, DifferentialEvolution, Random, Corners, LocalSearch, SparseRS),
        *(FGSM, PGD, APGD, Square, CarliniL2, CarliniLinf, MinL2),
    )
}
_BUDGET_OPTIONS = ("eps", "pixels")


def score_only_names() -> list[str]:
    return [name for name, attack in ATTACKS.items() if not attack.needs_gradients]


def parse(text: str | Attack) -> Attack:
    attack, *others = parse_all(text)
    if others:
        raise InputError(f"{text!r} has several budgets, and so is several attacks")
    return attack


def parse_all(text: str | Attack) -> list[Attack]:
    """An attack for each budget: `pgd:eps=2/255,4/255,steps=10` is two."""
    if isinstance(text, Attack):
        return [text]
    name, _, settings = (part.strip() for part in str(text).partition(":"))
    if name not in ATTACKS:
        close = get_close_matches(name.lower(), ATTACKS, n=1)
        hint = f"did you mean {close[0]!r}? " if close else ""
        raise InputError(f"unknown attack {name!r}: {hint}the attacks are {', '.join(ATTACKS)}")
    options: dict[str, list[str]] = {}
    last = ""
    for setting in filter(str.strip, settings.split(",")):
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals and last in _BUDGET_OPTIONS:
            options[last].append(key)
        elif value and key not in options:
            options[last := key] = [value]
        else:
            raise InputError(
                f"cannot read {text!r}: give each option once, as in {name}:target=3,queries=500"
            )
    choices = product(*options.values())
    return [ATTACKS[name](**dict(zip(options, values, strict=True))) for values in choices]
