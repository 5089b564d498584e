"""Confirms a candidate by the very bytes that are handed over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pixelaudit.core.arrays import Floats, Pixels
from pixelaudit.core.outcome import Example, pixel_changes
from pixelaudit.core.resize import frame
from pixelaudit.core.threat import Norms
from pixelaudit.core.upload import Upload, decode
from pixelaudit.models.service import Service
from pixelaudit.oracle.confirmation import Judge
from pixelaudit.oracle.files.cells import Cells
from pixelaudit.oracle.search import Search

_MOST_LISTED_PIXELS = 200


class _Saved(NamedTuple):
    file: bytes
    size: Norms
    details: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class FileJudge(Judge):
    """For one search of a photo. Its candidates are changed copies of `cells.image`."""

    search: Search
    photo: Pixels
    cells: Cells
    upload: Upload
    service: Service | None
    _successes: dict[bytes, _Saved] = field(default_factory=dict)

    @property
    def may_overrule(self) -> bool:
        return self.service is not None

    def logits_of_claims(
        self, images: Sequence[Pixels], is_success: Callable[[int, Floats], bool]
    ) -> list[Floats]:
        [image] = images
        [changed] = self.cells(image[None])
        file = self.upload.encode(changed)
        received = frame(decode(file), self.model.framing.for_files)
        [own] = super().logits_of_claims([received], is_success)
        logits = own if self.service is None else self.service.logits(file, own)
        if is_success(0, logits):
            size, details = Norms.between(self.photo, changed), {}
            if size.pixels <= _MOST_LISTED_PIXELS:
                changes = pixel_changes(self.photo, changed)
                details["pixels"] = [(c.row, c.column, *c.after) for c in changes]
            self._successes[image.tobytes()] = _Saved(file, size, details)
        elif is_success(0, own):
            self.search.was_overruled = True
        return [logits]

    def as_file(self, example: Example) -> Example:
        """One that it confirmed among the cells, as the user gets it."""
        file, size, details = self._successes[example.image.tobytes()]
        return replace(
            example, size=size, image=decode(file), clean=self.photo, details=details, file=file
        )
