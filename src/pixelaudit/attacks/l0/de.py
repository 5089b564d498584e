"""Differential evolution as in "One Pixel Attack" (Su, Vargas and Sakurai)."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from pixelaudit.attacks.base import L0Attack, Shape
from pixelaudit.core.outcome import StopReason
from pixelaudit.oracle.batch import Batch, Streams
from pixelaudit.oracle.oracle import Oracle


class DifferentialEvolution(L0Attack):
    """The paper's algorithm: rand/1 with no crossover, each child against its own parent.

    `stop` is "label" (when the prediction changes), "confidence" (when the target's probability
    reaches `target_above`, or without a target the label's falls to `label_below`) or "never".
    The outcome's `history` has that probability for the best member of each generation.
    """

    name: ClassVar[str] = "de"

    population: int = Field(default=400, ge=4, le=100_000)
    generations: int = Field(default=100, ge=0)
    scale: float = Field(default=0.5, gt=0, le=2)
    stop: Literal["label", "confidence", "never"] = "label"  # type: ignore[assignment]
    target_above: float = Field(default=0.9, gt=0, lt=1)
    label_below: float = Field(default=0.05, gt=0, lt=1)

    @classmethod
    def option_names(cls) -> list[str]:
        """Runs know an attack by its text form, in which `stop` comes after `scale`."""
        names = [name for name in super().option_names() if name != "stop"]
        names.insert(names.index("scale") + 1, "stop")
        return names

    def default_queries(self, shape: Shape) -> int:
        return self.population * (self.generations + 1)

    def run(self, oracle: Oracle, batch: Batch) -> None:
        _, height, width, channels = batch.images.shape
        random, criterion, each = batch.random, batch.criterion, (self.population, self.pixels)
        # A member is a row, a column and a colour for each pixel, as real numbers.
        limits = random.keys.new_tensor([height, width, *[256] * channels]).float()
        highest = torch.cat([limits[:2].nextafter(limits[:2] * 0), limits[2:] - 1])

        def clipped(members: Tensor) -> Tensor:
            return members.clamp_min(0).minimum(highest)

        def as_pixels(members: Tensor) -> Tensor:
            return torch.cat([members[..., :2], members[..., 2:].round()], 3).long()

        def losses_of(members: Tensor) -> Tensor:
            pixels = as_pixels(members)
            positions = pixels[..., 0] * width + pixels[..., 1]
            logits = oracle.scores_of_edits(None, positions, pixels[..., 2:]).logits
            return criterion.log_odds(logits.double())

        places, colours = random.uniform(*each, 2) * limits[:2], random.normal(*each, channels)
        members = clipped(torch.cat([places, 128 + 127 * colours], 3))
        losses, rows = losses_of(members), torch.arange(len(batch), device=limits.device)[:, None]
        for generation in range(self.generations + 1):
            if generation:
                first, second, third = members[rows, three_others(self.population, random)]
                children = clipped(first + self.scale * (second - third))
                child_losses = losses_of(children)
                # The same image twice is a tie, whatever rounding makes of it.
                differs = (as_pixels(children) != as_pixels(members)).flatten(2).any(2)
                wins = (child_losses < losses) & differs
                members = children.where(wins[..., None, None], members)
                losses = child_losses.where(wins, losses)
            probability = (losses.amin(1) * (-1 if criterion.is_targeted else 1)).sigmoid()
            oracle.record(probability)
            if self.stop == "confidence" and criterion.is_targeted:
                oracle.stop(probability >= self.target_above, StopReason.CONFIDENT)
            elif self.stop == "confidence":
                oracle.stop(probability <= self.label_below, StopReason.CONFIDENT)
        oracle.stop(oracle.active, StopReason.LAST_GENERATION)


def three_others(count: int, random: Streams) -> Tensor:
    """For each of an image's `count` members, three others, all distinct, as (3, N, count)."""
    taken = torch.arange(count, device=random.keys.device).expand(1, len(random.keys), -1)
    for drawn in range(1, 4):
        picks = random.integers(count - drawn, count)
        for used in taken.sort(0).values:
            picks += picks >= used
        taken = torch.cat([taken, picks[None]])
    return taken[1:]
