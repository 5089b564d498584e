"""The attacks, each a frozen object with the text form `name:key=value,...`."""

from collections.abc import Iterable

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
from pixelaudit.core.settings import read_settings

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
_BUDGETS = ("eps", "pixels")


def score_only_names() -> list[str]:
    return [name for name, attack in ATTACKS.items() if not attack.needs_gradients]


def distinct(attacks: Iterable[Attack]) -> list[Attack]:
    """One for each text form, which is what a run knows an attack by."""
    return list({str(attack): attack for attack in attacks}.values())


def parse(text: str | Attack) -> Attack:
    attack, *others = parse_all(text)
    if others:
        raise InputError(f"{text!r} has several budgets, and so is several attacks")
    return attack


def parse_all(text: str | Attack) -> list[Attack]:
    """An attack for each budget: `pgd:eps=2/255,4/255,steps=10` is two."""
    return [text] if isinstance(text, Attack) else read_settings(text, ATTACKS, "attack", _BUDGETS)
