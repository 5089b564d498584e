"""How a faint attack and the engine talk: the attack yields a `Look`, and reads its `Rows`."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import ArrayLike
    from torch import Tensor


class Look(NamedTuple):
    """Asks what the model makes of each awake row's image plus `change`."""

    change: "Tensor"
    whole: bool = True  # in whole grey levels, and so a candidate for an example
    gradient: bool = True
    soft: bool = True  # the loss is cross-entropy, as log-odds; if not, the margin
    zoom: "Tensor | None" = None  # (N, 3): each row is seen at this scale, and shifted
    last: bool = False  # the verifier must see it anyway, so nothing else looks at it


Looks: TypeAlias = Iterator[Look]


class Rows(SimpleNamespace):
    """The state of many searches. Every attribute has a row for each, also those an attack adds.

    At each `Look` the engine may remove finished rows from all of them, so an attack keeps no
    tensor in a local variable across a `yield`. Single numbers have the shape (N, 1, 1, 1).
    """

    low: "Tensor"  # the change that would make each value black
    high: "Tensor"  # and white
    rivals: "Tensor"  # (N, classes): the wrong classes that the loss counts
    nearest: "Tensor"  # (N, classes - 1): the wrong classes, nearest first
    lead: "Tensor"  # how far below zero a smallest example must take the margin
    awake: "Tensor"  # the rows to look at; the attack may clear some
    allowed: "Tensor"  # a row falls asleep when it has had this many looks

    # The answer to the last look. A sleeping row has infinite margin and loss, and no gradient.
    margin: "Tensor"  # below zero, the row is fooled
    loss: "Tensor"
    gradient: "Tensor"  # of the loss

    def draw(self, sample: "Callable[[np.random.Generator], ArrayLike]") -> "Tensor":
        """Random numbers from the stream of each awake row, and zeros for the others."""
        awake = self.awake.flatten()
        drawn = np.array([sample(rng) for rng in self.streams[awake.numpy(force=True)]], np.float32)
        numbers = self.low.new_zeros(len(awake), *drawn.shape[1:])
        numbers[awake] = self.low.new_tensor(drawn)
        return numbers

    def each(self, value: float) -> "Tensor":
        return self.low.new_full((len(self.low), 1, 1, 1), value)

    def aim_at(self, place: int) -> None:
        """Let the loss count only the wrong class that is nearest but `place`."""
        self.rivals = (self.rivals & False).scatter(1, self.nearest[:, place, None], True)

    def wake(self) -> None:
        self.awake = self.looks < self.allowed

    def keep(self, kept: "Tensor") -> None:
        """`kept` holds the indices of the rows that go on."""
        on_cpu = kept.numpy(force=True)
        for name, values in vars(self).items():
            is_array = isinstance(values, np.ndarray)
            setattr(self, name, values[on_cpu] if is_array else values.index_select(0, kept))
