"""How much harm one pixel can do at each position of an image."""

from dataclasses import dataclass

from pixelaudit.core.arrays import Flags, Floats, Ints, Pixels
from pixelaudit.core.classes import Classes


@dataclass(frozen=True, eq=False)
class Harm:
    """Arrays are (H, W). With a stride above 1, each block repeats its one probed position."""

    clean: Pixels
    classes: Classes
    label: int  # the model's answer on the clean image
    margin: float  # by how many logits that answer leads
    drop: Floats  # how much of the lead the worst corner colour takes away
    towards: Ints  # the class that then comes closest, or wins
    colour: Pixels  # that colour, as (H, W, C)
    probed: Flags
    stride: int

    @property
    def fools(self) -> Flags:
        """The probed positions at which a corner colour changes the answer."""
        return self.probed & (self.drop > self.margin)
