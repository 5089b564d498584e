"""Runs a simplified graph: on whole images, or on one-pixel changes to cached ones."""

import math
from collections.abc import Iterator

import torch

from pixelaudit.graph.cone.planner import Planner
from pixelaudit.graph.cone.tables import Pixel
from pixelaudit.graph.dense import DenseRewriter, numbers_per_image, plain_cost, reuse_memory
from pixelaudit.graph.program import Graph, Node, Program, in_order

# Bytes in a batch's largest tensor. On a CPU it should stay in cache; a GPU wants work.
_CPU_TENSOR_BYTES, _GPU_TENSOR_BYTES = 8 * 2**20, 512 * 2**20
# The C allocator gives anything larger fresh pages each time, and page faults are slow.
_REUSED_BYTES = 31 * 2**20
_CONE_BATCH = 64
# Kernels are compiled for each batch size, and round differently for the very smallest.
_BATCH_STEP = 8
_CPU_CACHE_BYTES, _GPU_CACHE_BYTES = 400 * 2**20, 4 * 2**30


def batch_size(numbers_per_image: float, like: torch.Tensor, least: int) -> int:
    """`least` is how many images it takes to make fetching the weights worth while."""
    budget = _GPU_TENSOR_BYTES if like.is_cuda else _CPU_TENSOR_BYTES
    size = like.element_size() * numbers_per_image
    fitting = max(budget / size, min(least, _REUSED_BYTES / size), 1)
    return min(2 ** int(math.log2(fitting)), 8192 if like.is_cuda else 1024)


def natural_batch(graph: Graph, like: torch.Tensor, least: int) -> int:
    return batch_size(max(map(numbers_per_image, in_order([graph.output]))), like, least)


class DenseNetwork:
    """The whole graph, with the fastest kernel for each call."""

    def __init__(self, graph: Graph, like: torch.Tensor, batch: int | None = None) -> None:
        natural = natural_batch(graph, like, least=4)
        rewriter = DenseRewriter(natural)
        self._graph = graph
        self._program = Program([rewriter.rewrite_all(graph)])
        reuse_memory(self._program.nodes)
        self.cost = rewriter.cost
        self.batch_size = batch or natural

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        inputs = {self._graph.image: images, self._graph.count: len(images)}
        output: torch.Tensor = self._program.run(inputs)[0]
        return output


class ConeNetwork:
    """Holds the activations of up to `slots` base images, and scores pixels changed in them."""

    def __init__(
        self, graph: Graph, like: torch.Tensor, batch: int | None = None, side: int = 1
    ) -> None:
        """With `side`, a candidate sets a square of pixels, and has colours (side, side, C)."""
        rewriter = DenseRewriter(_CONE_BATCH)
        self._graph, self._like, self._side = graph, like, side
        self._plan = plan = Planner(graph, rewriter, like, side)
        self._scoring = Program([plan.output])
        reuse_memory(self._scoring.nodes)
        self._updates = plan.updates + plan.map_updates()
        self._moving = Program([node for node, _ in self._updates])
        self._filling = Program(list(plan.tables))

        self.cost, self.dtype = rewriter.cost, like.dtype
        self.fill_cost = sum(map(plain_cost, self._filling.nodes))
        self.move_cost = plan.window_cost
        self.stopped_at = plan.stopped_at and plan.stopped_at.name
        self.batch_size = batch or batch_size(rewriter.largest, like, least=4 * _CONE_BATCH)
        sizes = [table.numbers_per_image for table in plan.tables.values()] or [1]
        self.fill_size = batch_size(max(sizes), like, least=1)
        budget = _GPU_CACHE_BYTES if like.is_cuda else _CPU_CACHE_BYTES
        fitting = budget // (sum(sizes) * like.element_size())
        self.slots = max(1, min(fitting, 1024 if like.is_cuda else 64))
        for table in plan.tables.values():
            table.reserve(self.slots, self.batch_size + _BATCH_STEP)

    def fill(self, slots: torch.Tensor, images: torch.Tensor) -> None:
        """Make `images` (N, C, H, W) the base images of `slots`."""

        def store(node: Node, maps: torch.Tensor) -> None:
            self._plan.tables[node].store(slots, _as_map(maps))

        # One image alone would take kernels that round differently.
        images = (
            images.repeat(2, 1, 1, 1) if len(images) == 1 and images.numel() <= 20480 else images
        )
        inputs = {self._graph.image: images, self._graph.count: len(images)}
        self._filling.run(inputs, self._plan.tables, store)

    def score(self, batch: Pixel, colours: torch.Tensor) -> torch.Tensor:
        """The outputs (N, K) for any number of candidates, with `colours` (N, C) in 0..255."""
        outputs = [
            self._scoring.run(self._inputs(*part))[0].reshape(len(part[1]), -1)
            for part in self._split(batch, colours)
        ]
        if not outputs:
            return self._like.new_empty(0, int(numbers_per_image(self._graph.output)))
        return torch.cat(outputs)[: len(colours)]

    def move(self, batch: Pixel, colours: torch.Tensor) -> None:
        """Change one pixel in each of some distinct base images, at the price of scoring it."""
        windows: dict[Node, torch.Tensor] = {}

        def keep(node: Node, values: torch.Tensor) -> None:
            windows[node] = values.clone()

        for part, part_colours in self._split(batch, colours):
            self._moving.run(self._inputs(part, part_colours), set(self._moving.outputs), keep)
            for node, read in self._updates:
                read.write(part, windows[node])

    def _split(self, batch: Pixel, colours: torch.Tensor) -> Iterator[tuple[Pixel, torch.Tensor]]:
        """Batches of nearly equal size, the last filled up with repeats."""
        if not (count := len(colours)):
            return
        steps = math.ceil(count / _BATCH_STEP)
        size = math.ceil(steps / math.ceil(count / self.batch_size)) * _BATCH_STEP
        order = torch.arange(steps * _BATCH_STEP, device=colours.device).clamp_(max=count - 1)
        for part in torch.split(order, size):
            yield Pixel(*(column[part] for column in batch)), colours[part].to(self._like.dtype)

    def _inputs(self, batch: Pixel, colours: torch.Tensor) -> dict[Node, object]:
        plan, count = self._plan, self._graph.count
        squares = colours.reshape(len(colours), self._side, self._side, -1).permute(0, 3, 1, 2)
        return {plan.batch: batch, plan.colours: squares, count: len(colours)}


def _as_map(values: torch.Tensor) -> torch.Tensor:
    return values[:, :, None, None] if values.ndim == 2 else values
