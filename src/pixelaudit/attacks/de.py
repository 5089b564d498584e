"""Differential evolution as in "One Pixel Attack" (Su, Vargas and Sakurai)."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from pixelaudit.attacks.base import FixedPixelAttack, Search, Shape, Task
from pixelaudit.core.arrays import Floats, Ints
from pixelaudit.core.edits import Candidates
from pixelaudit.core.goal import Goal


class DifferentialEvolution(FixedPixelAttack):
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

    def default_queries(self, shape: Shape) -> int:
        return self.population * (self.generations + 1)

    @property
    def stops_at_success(self) -> bool:
        return self.stop == "label"

    def loss(self, goal: Goal, logits: Floats) -> Floats:
        return goal.loss(logits)

    def search(self, task: Task) -> Search:
        height, width, channels = task.clean.shape
        rng, each = task.rng, (self.population, self.pixels)
        # A member is a row, a column and a colour for each pixel, as real numbers.
        highest = np.array([*np.nextafter([height, width], 0), *[255] * channels])
        places = rng.uniform(0, [height, width], (*each, 2))
        members = np.dstack([places, rng.normal(128, 127, (*each, channels))]).clip(0, highest)
        losses = task.goal.loss((yield _as_candidates(members, width)))

        for generation in range(self.generations + 1):
            if generation:
                first, second, third = members[three_others(self.population, rng)]
                children = (first + self.scale * (second - third)).clip(0, highest)
                asked, parents = _as_candidates(children, width), _as_candidates(members, width)
                child_losses = task.goal.loss((yield asked))
                # The same image twice is a tie, whatever rounding makes of it.
                differs = (asked.positions != parents.positions) | (
                    asked.colours != parents.colours
                ).any(2)
                wins = (child_losses < losses) & differs.any(axis=1)
                members[wins], losses[wins] = children[wins], child_losses[wins]
            odds = losses.min() if task.goal.target is None else -losses.min()
            probability = float(np.exp(-np.logaddexp(0, -odds)))
            task.history.append(probability)
            if self.stop == "confidence" and self._is_confident(task.goal, probability):
                return "confident"
        return "last generation"

    def _is_confident(self, goal: Goal, probability: float) -> bool:
        if goal.target is None:
            return probability <= self.label_below
        return probability >= self.target_above


def three_others(count: int, rng: np.random.Generator) -> Ints:
    """For each of `count` members, three others, all distinct, as (3, count)."""
    taken = np.arange(count)[None]
    for drawn in range(1, 4):
        picks = rng.integers(count - drawn, size=count)
        for used in np.sort(taken, axis=0):
            picks += picks >= used
        taken = np.vstack([taken, picks])
    return taken[1:]


def _as_candidates(members: Floats, width: int) -> Candidates:
    rows, columns = members[..., 0].astype(int), members[..., 1].astype(int)
    return Candidates(rows * width + columns, np.rint(members[..., 2:]).astype(np.uint8))
