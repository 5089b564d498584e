"""Finds an attack by its name, and reads its text form."""

from collections.abc import Iterable, Iterator, Mapping

from pixelaudit import attacks
from pixelaudit.attacks.base import Attack, LpAttack
from pixelaudit.core.errors import InputError
from pixelaudit.core.settings import read_settings

# Each attack's name, and its class as `__init__.pyi` exports it.
_CLASSES = {
    "pixel": "Pixel",
    "pixel-grad": "PixelGrad",
    "pixel-labels": "PixelLabels",
    "de": "DifferentialEvolution",
    "random": "Random",
    "corners": "Corners",
    "lsa": "LocalSearch",
    "sparse-rs": "SparseRS",
    "certify": "Certify",
    "fgsm": "FGSM",
    "pgd": "PGD",
    "apgd": "APGD",
    "autoattack": "AutoAttack",
    "square": "Square",
    "rays": "RayS",
    "cascade": "Cascade",
    "cw-l2": "CarliniL2",
    "cw-linf": "CarliniLinf",
    "min-l2": "MinL2",
}


class _Registry(Mapping[str, type[Attack]]):
    def __getitem__(self, name: str) -> type[Attack]:
        kind: type[Attack] = getattr(attacks, _CLASSES[name])
        return kind

    def __iter__(self) -> Iterator[str]:
        return iter(_CLASSES)

    def __len__(self) -> int:
        return len(_CLASSES)


ATTACKS = _Registry()


def score_only_names() -> list[str]:
    return [name for name, a in ATTACKS.items() if a.access != "gradients" and not a.certifies]


def distinct(attacks: Iterable[Attack]) -> list[Attack]:
    """One for each text form, which is what a run knows an attack by."""
    chosen: dict[str, Attack] = {}
    for attack in attacks:
        if type(chosen.get(str(attack), attack)) is not type(attack):
            raise InputError(f"two different attacks are both called {attack}: rename one")
        chosen[str(attack)] = attack
    return list(chosen.values())


def parse(text: str | Attack) -> Attack:
    attack, *others = parse_all(text)
    if others:
        raise InputError(f"{text!r} has several budgets, and so is several attacks")
    return attack


def parse_all(text: str | Attack) -> list[Attack]:
    """An attack for each budget: `pgd:eps=2/255,4/255,steps=10` is two."""
    if isinstance(text, Attack):
        if getattr(text, "name", LpAttack.name) == LpAttack.name:
            raise InputError(f"{type(text).__name__} needs a `name`, which runs know it by")
        return [text]
    return read_settings(text, ATTACKS, "attack", listable=("eps", "pixels"))
