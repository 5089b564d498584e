"""One of the paper's three networks, with the images as it gets them."""

from dataclasses import dataclass

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError
from pixelaudit.core.spaces import Space
from pixelaudit.engine.prepare import Setup
from pixelaudit.engine.subjects import read_item
from pixelaudit.models.torch_module import TorchBackend


@dataclass(frozen=True)
class Network:
    role: str
    title: str
    setup: Setup
    space: Space  # that Keras gives the paper's network

    @property
    def backend(self) -> TorchBackend:
        assert isinstance(self.setup.model.backend, TorchBackend)
        return self.setup.model.backend

    def image(self, index: int) -> Pixels:
        item = read_item(self.setup, index)
        if item.clean is None:
            raise InputError(f"{item.sample.name} is {item.problem}: mend or remove it")
        return item.clean

    def label(self, index: int) -> int:
        assert self.setup.label_of is not None
        return self.setup.label_of(index)

    def answer(self, image: Pixels) -> int:
        return int(self.setup.model.classify([image])[0].argmax())
