"""An attack from torchattacks or foolbox, or a function of the same kind."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from pixelaudit.attacks.base import LpAttack, Shape
from pixelaudit.attacks.lp.bridge import THEIR_NORMS, BridgedAttack, Member
from pixelaudit.core.errors import InputError, as_input_error


class External(BridgedAttack):
    """As in `External(torchattacks.PGD, eps=8/255, steps=10)`.

    `attack` is a class from torchattacks or foolbox, or a function `(model, images, labels)` that
    returns images, all (N, C, H, W) in 0..1. `norm`, `eps`, `target` and `queries` are ours, and
    any other option is the attack's. It also gets `eps`, `norm` and `n_classes` if it takes them.
    `norm` is L2 for an attack with that in its name, and otherwise L-inf.
    """

    name: ClassVar[str] = "external"

    attack: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]

    def __init__(self, attack: Callable[..., Any], /, **options: Any) -> None:
        if not inspect.isclass(attack) and not inspect.isfunction(attack):
            raise InputError(
                "External takes an attack's class and its options, as in "
                "External(torchattacks.PGD, steps=10), or a function"
            )
        ours = {name: options.pop(name) for name in LpAttack.model_fields if name in options}
        ours["norm"] = str(ours.get("norm", "l2" if "L2" in attack.__name__ else "linf")).lower()
        ours |= {"attack": attack, "options": tuple(sorted(options.items()))}
        super().__init__(**ours)
        with as_input_error(f"{self._title} does not take these options", TypeError):
            inspect.signature(attack).bind_partial(**options)

    def __str__(self) -> str:
        ours = self.model_dump(exclude_defaults=True, exclude={"attack", "options"})
        options = ours | self._spelt_out() | dict(self.options)
        return f"{self._title}:{','.join(f'{name}={value}' for name, value in options.items())}"

    @property
    def _title(self) -> str:
        return f"{self.attack.__module__.partition('.')[0].strip('_')}.{self.attack.__name__}"

    def default_queries(self, shape: Shape) -> int:
        return 10_000

    def members(self, classes: int) -> list[Member]:
        eps, takes = self.threat_model.radius / 255, inspect.signature(self.attack).parameters
        known = {"eps": eps, "norm": THEIR_NORMS[self.norm], "n_classes": classes}
        options = {name: known[name] for name in known if name in takes} | dict(self.options)

        def member(model: torch.nn.Module, images: Tensor, labels: Tensor, seed: int) -> Any:
            if not inspect.isclass(self.attack):
                return self.attack(model, images, labels, **options)
            if any(base.__module__.startswith("foolbox.") for base in self.attack.__mro__):
                return self._by_foolbox(self.attack(**options), model, images, labels)
            kind: Any = self.attack
            attack = kind(model, **options)
            if self.target is not None:
                attack.set_mode_targeted_by_label(quiet=True)
            return attack(images, labels)

        return [member]

    def _by_foolbox(
        self, attack: Any, model: torch.nn.Module, images: Tensor, labels: Tensor
    ) -> Any:
        import foolbox

        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
        goal = labels if self.target is None else foolbox.TargetedMisclassification(labels)
        _, clipped, _ = attack(wrapped, images, goal, epsilons=self.threat_model.radius / 255)
        return clipped
