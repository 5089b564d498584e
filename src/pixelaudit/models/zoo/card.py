"""A zoo network's weights file, which says what it holds and how it was made."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import nn

from pixelaudit.core.errors import as_input_error
from pixelaudit.models.weights import save_weights


@dataclass(frozen=True)
class Card:
    network: str
    classes: int
    class_names: list[str]
    mean: list[float]
    std: list[float]
    recipe: str
    seed: int
    trained_on: int  # images
    correct: int  # of those that it was tested on, in half precision as stored
    tested_on: int


def write_weights(path: Path, network: nn.Module, card: Card) -> None:
    state = {k: t.half() if t.is_floating_point() else t for k, t in network.state_dict().items()}
    save_weights(path, state, card=json.dumps(asdict(card)))


def read_card(path: Path) -> Card | None:
    """None for weights that `train` did not write."""
    if path.suffix != ".safetensors":
        return None
    with as_input_error(
        f"{path} is not a readable weights file", OSError, SafetensorError, ValueError, TypeError
    ):
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("card")
        return None if text is None else Card(**json.loads(text))
