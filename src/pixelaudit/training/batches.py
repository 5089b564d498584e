"""What each step of training sees."""

import numpy as np

from pixelaudit.core.arrays import Flags, Ints, Pixels
from pixelaudit.training.recipes import LARGEST_SHIFT
from pixelaudit.training.splits import LabelledImages


class Batches:
    """A batch depends on the seed and the step alone, so a resumed run is the unbroken one."""

    def __init__(self, train_set: LabelledImages, size: int, seed: int, mirror: bool) -> None:
        self._train_set, self._size, self._seed, self._mirror = train_set, size, seed, mirror
        self.per_epoch = max(len(train_set.labels) // size, 1)

    def at(self, step: int) -> tuple[Pixels, Ints, np.random.Generator]:
        """Images, labels, and a stream for the step's other choices."""
        epoch, place = divmod(step, self.per_epoch)
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._train_set.labels))
        chosen = order[place * self._size : (place + 1) * self._size]
        # Each image is mirrored in every other epoch, so that none is seen twice the same way.
        mirrored = ((chosen + epoch) % 2 == 1) & self._mirror
        rng = np.random.default_rng([self._seed, epoch, place])
        images = _varied(self._train_set.images[chosen], mirrored, rng)
        return images, self._train_set.labels[chosen], rng


def _varied(images: Pixels, mirrored: Flags, rng: np.random.Generator) -> Pixels:
    count, height, width, _ = images.shape
    edge = min(LARGEST_SHIFT, min(height, width) // 16)
    padded = np.pad(images, ((0, 0), (edge, edge), (edge, edge), (0, 0)), "reflect")
    padded[mirrored] = padded[mirrored, :, ::-1]
    corners = rng.integers(2 * edge + 1, size=(count, 2))
    pairs = zip(padded, corners, strict=True)
    return np.stack([image[y : y + height, x : x + width] for image, (y, x) in pairs])
