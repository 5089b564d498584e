"""`zoo:NAME`: the one-pixel paper's networks, as `pixelaudit train` makes them."""

from pathlib import Path

import torch

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError
from pixelaudit.core.files import cache_folder
from pixelaudit.core.framing import Framing
from pixelaudit.models.request import Loaded, Wanted, existing_file
from pixelaudit.models.weights import load_weights
from pixelaudit.models.zoo.card import read_card
from pixelaudit.models.zoo.networks import NETWORKS

FRAMING = Framing((32, 32), 3)
SHIPPED = ("allconv", "nin")


def require_network(name: str) -> None:
    if name not in NETWORKS:
        raise InputError(f"the zoo has {', '.join(NETWORKS)}, and no {name!r}")


def zoo_weights(name: str) -> Path:
    """Where `zoo:NAME` looks for its weights. `train` makes those that are not shipped."""
    require_network(name)
    folder = Path(__file__).parent if name in SHIPPED else cache_folder() / "zoo"
    return folder / f"{name}.safetensors"


def load(text: str, wanted: Wanted) -> Loaded:
    require_network(name := text.removeprefix("zoo:"))
    if wanted.weights is None and not zoo_weights(name).exists():
        raise InputError(f"{text} is too large to ship: run pixelaudit train {name} cifar10")
    if wanted.framing.size not in (None, FRAMING.size) or wanted.framing.channels == 1:
        raise InputError(f"{text} takes 32x32 colour images, and others are resized to that")
    weights = existing_file(str(wanted.weights or zoo_weights(name)))
    # Weights that were tuned from the zoo's own take the same input.
    card = read_card(weights) or read_card(existing_file(str(zoo_weights(name))))
    if card is None or card.network != name:
        raise InputError(f"{weights} does not hold the weights of {text}")
    with torch.random.fork_rng(devices=[]):
        network = NETWORKS[name](card.classes)
    load_weights(network, weights)
    classes = Classes(card.classes, tuple(card.class_names))
    return Loaded(network, FRAMING, {"mean": card.mean, "std": card.std}, classes, has_weights=True)
