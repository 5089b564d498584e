"""The stages from a search's candidate to the model's input: the photo, its file, and resizing."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.filter import Filter
from pixelaudit.core.framing import Framing
from pixelaudit.core.region import Region
from pixelaudit.core.threat import L0
from pixelaudit.core.upload import Upload
from pixelaudit.defences.filters import Chain, Jpeg
from pixelaudit.oracle.files.cells import Cells, cells_along
from pixelaudit.oracle.files.resizing import Resizing

if TYPE_CHECKING:
    from pixelaudit.attacks import Attack


class Route(Filter):
    """It takes one candidate at a time: a batch of full-size photos could fill the memory."""

    def __init__(
        self,
        photo: Pixels,
        upload: Upload,
        framing: Framing,
        attack: "Attack",
        region: Region | None,
    ) -> None:
        resizing, is_sparse = Resizing(framing, photo), isinstance(attack.threat_model, L0)
        spans = (slice(None),) * 2 if region is None else (region.rows, region.columns)
        rows, columns = (
            cells_along(
                _only_into(span, weights), attack.most_cells(weights.shape[0]), is_sparse,
                upload.is_lossless,
            )
            for span, weights in zip(spans, resizing.weights, strict=True)
        )  # fmt: skip
        self.cells = Cells(photo, (rows, columns))
        self._jpeg = None if upload.quality is None else Jpeg(quality=upload.quality)
        self._stages = Chain([self.cells, *filter(None, [self._jpeg]), resizing])
        self._scale, self._to_cells = resizing.scale, resizing.backward_to_cells(self.cells.sums)

    def __call__(self, images: Pixels) -> Pixels:
        return np.concatenate([self._stages(image[None]) for image in images])

    @property
    def backward(self) -> Callable[[Floats], Floats]:
        return self._transposed

    def _transposed(self, slopes: Floats) -> Floats:
        """That of the stages, with each taken at the model's size and not at the photo's."""
        if self._jpeg is not None:
            slopes = self._jpeg.without_fine_colour(slopes, self._scale)
        return self._to_cells(slopes)


def _only_into(span: slice, weights: Any) -> Any:
    """The weights of those lines of a photo that weigh most within a span of the model's."""
    is_inside = np.isin(weights.argmax(axis=0), np.arange(weights.shape[0])[span])
    # A photo that is enlarged may have no such line, and then those that reach the span will do.
    return weights[span].multiply(is_inside) if is_inside.any() else weights[span]
