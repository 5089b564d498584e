"""Compares an evaluator with the user's own model before any search relies on it."""

import numpy as np

from pixelaudit.cone.graph import UnsupportedError
from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.asks import Evaluator, Request
from pixelaudit.core.edits import Candidates
from pixelaudit.core.goal import TOLERANCE, Goal, disagreement
from pixelaudit.models import Model


class SelfCheck:
    """Two opposite corners and the centre, then the centre's neighbour on top of the centre."""

    def __init__(self, model: Model, image: Pixels) -> None:
        height, width, channels = image.shape
        centre = height // 2 * width + width // 2
        positions = np.array([[0], [height * width - 1], [centre], [max(centre - 1, 0)]])
        colours = np.where(image.reshape(-1, channels)[positions] > 127, 0, 255).astype(np.uint8)
        alone = Candidates(positions[:3], colours[:3])
        self._asks = [alone, Candidates(positions[3:], colours[3:], alone.edit(2))]
        self._image = image
        self._expected = model.logits(np.concatenate([ask.render(image) for ask in self._asks]))

    def require(self, evaluator: Evaluator, name: str) -> str:
        """Words for the record if it agrees; raises if it does not."""
        image = self._image.copy()  # its own, so that no search inherits this cache
        found = [
            evaluator.score([Request(0, image, self._expected[0], ask, Goal(0))])[0]
            for ask in self._asks
        ]
        error = disagreement(np.concatenate(found), self._expected)
        if not agrees(np.concatenate(found), self._expected):
            raise UnsupportedError(f"its {name} differed from the model by {error:.1e} at start-up")
        return f"within {error:.0e} of the model at start-up"


def agrees(found: Floats, expected: Floats) -> bool:
    return disagreement(found, expected) <= TOLERANCE
