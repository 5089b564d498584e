"""A set of images that are read one at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pixelaudit.core.arrays import Ints, Pixels
from pixelaudit.core.errors import InputError, UnreadableError


class Numbers(Sequence[str]):
    """The names of images that have only their place."""

    def __init__(self, count: int) -> None:
        self._places = range(count)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        return str(self._places[index])


@dataclass(frozen=True)
class Dataset:
    source: str
    names: Sequence[str]
    read: Callable[[int], Pixels]  # uint8 (H, W, 1 or 3)
    channels: int  # what the model is offered first
    labels: Ints | None = None
    # With these, labels index this list, which need not be in the model's order.
    label_names: Sequence[str] | None = None
    labels_are_indices: bool = True
    # For images that may differ in size: one's height and width, or None, without decoding it.
    measure: Callable[[int], tuple[int, int] | None] | None = None
    # For labels that are only known once their image is read, in place of `labels`.
    read_label: Callable[[int], Any] | None = None
    notes: Sequence[str] = ()
    paths: Mapping[str, str | None] = field(default_factory=dict)  # that open it again, if any do
    # The labels are places in the model's output, even where its classes are named by numbers.
    has_model_indices: bool = False

    def __len__(self) -> int:
        return len(self.names)

    def noting(self, *notes: str) -> "Dataset":
        return replace(self, notes=[*self.notes, *notes])

    def require(self, index: int) -> Pixels:
        """An image that the job cannot do without."""
        try:
            return self.read(index)
        except UnreadableError as error:
            raise InputError(f"{self.names[index]} is {error}: mend or remove it") from error

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or self.read_label is not None

    def two_sizes(self, indices: Sequence[int]) -> dict[tuple[int, int], str]:
        """Up to two different sizes among these images, each with the name of one."""
        found: dict[tuple[int, int], str] = {}
        for index in indices:
            if self.measure is None or len(found) == 2:
                break
            if size := self.measure(index):
                found.setdefault(size, self.names[index])
        return found

    def sample(self, limit: int | None, seed: int, including: Sequence[int] = ()) -> list[int]:
        """Indices of `limit` random images, each class in its share, in input order.

        A larger sample holds a smaller one, except for a rare image where classes differ in size.
        """
        count = len(self)
        if limit is None or limit >= count:
            return list(range(count))
        rng = np.random.default_rng(seed)
        labels = np.zeros(count, int) if self.labels is None else self.labels
        _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        is_free = ~np.isin(np.arange(count), including)
        order = np.lexsort((rng.permutation(count), is_free, classes))
        own = classes[order]
        rank = np.arange(count) - (np.cumsum(sizes) - sizes)[own]
        # Each class's images take equal steps from 0 to 1, from a random start.
        turn = (rank + rng.random(len(sizes))[own]) / sizes[own]
        # The whole part of each class's share comes first, and nothing goes past its next image.
        share = sizes[own] * limit
        tier = 1 + ((rank + 1) * count > share).astype(int) + (rank * count >= share)
        return sorted(order[np.lexsort((turn, tier * is_free[order]))[:limit]].tolist())
