"""How each of the papers' networks is trained."""

from dataclasses import dataclass

# Up to which share of the steps images are shrunk to which side. Early steps learn as much
# from small images, at a fraction of the cost.
SIDES = ((0.35, 16), (0.65, 24), (1.0, 32))
LARGEST_SHIFT = 2


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch: int = 128
    chunk: int = 32  # images that pass together, and share their batch norm statistics

    def __str__(self) -> str:
        sides = ", ".join(str(side) for _, side in SIDES)
        return (
            f"{self.epochs} epochs in batches of {self.batch}, at sides {sides}; flips and shifts "
            f"of {LARGEST_SHIFT} pixels; Muon for the convolutions and Adam for the rest"
        )


RECIPES = {"allconv": Recipe(4), "nin": Recipe(7), "vgg16": Recipe(3, batch=256, chunk=128)}
