"""One of the paper's three networks, with the images as it gets them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pixelaudit as pa
from pixelaudit.core.arrays import Pixels
from pixelaudit.core.classes import Classes
from pixelaudit.core.spaces import Space

if TYPE_CHECKING:
    from pixelaudit.models.torch_module import TorchBackend


@dataclass(frozen=True)
class Network:
    role: str
    title: str
    model: pa.Model
    data: pa.Dataset  # as the model gets it
    space: Space  # that Keras gives the paper's network

    @property
    def backend(self) -> "TorchBackend":
        backend = pa.torch_backend(self.model)
        assert backend is not None
        return backend

    def image(self, index: int) -> Pixels:
        return self.data.require(index)

    def label(self, index: int) -> int:
        assert self.data.read_label is not None
        return int(self.data.read_label(index))

    def answer(self, image: Pixels) -> int:
        return int(self.model.classify([image])[0].argmax())

    @property
    def classes(self) -> Classes:
        assert self.model.classes is not None
        return self.model.classes
