"""Rewrites a graph over whole images into one over the windows that a pixel reaches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from pixelaudit.core.arrays import Ints
from pixelaudit.graph import locality
from pixelaudit.graph.capture import CAPTURE_BATCH, pick
from pixelaudit.graph.cone import sparse
from pixelaudit.graph.cone.tables import Axes, Pixel, Read, Table, Weigh
from pixelaudit.graph.cone.windows import Window, union
from pixelaudit.graph.dense import DenseRewriter
from pixelaudit.graph.layers import MUST_COST, Conv, ImpulseConv, Pool, global_mean
from pixelaudit.graph.program import Graph, Node, in_order, users_of
from pixelaudit.graph.winograd import MEMORY_COST, WinogradConv

Windows = tuple[Window, ...]  # rows, then columns
NCHW = (2, 3)
# Gathering a linear layer's weights costs this many times as much as streaming through them.
_GATHER_PENALTY = 8
_THIN = 4  # channels: as few as an image has
_CANDIDATES_PER_IMAGE = 128  # among which the cost of caching a map is shared


@dataclass(frozen=True)
class Cone:
    """A node of the original graph, as computed for each candidate on its own window."""

    values: Node
    windows: Windows
    axes: Axes = NCHW
    places: Node | None = None  # if `values` holds only the reached cells: see `sparse.Packing`

    @property
    def size(self) -> tuple[int, int]:
        return self.windows[0].size, self.windows[1].size


class Planner:
    """Builds the windowed graph from `colours` and `batch` to `output`.

    `tables` are the clean activations that it reads, by original node, and `updates` say how
    to refresh each table from a candidate's own result.
    """

    def __init__(
        self, graph: Graph, rewriter: DenseRewriter, like: torch.Tensor, side: int
    ) -> None:
        """A candidate sets a square of `side` pixels, with its first corner at its position."""
        self.colours, self.batch = Node(None), Node(None)
        self.tables: dict[Node, Table] = {}
        self.updates: list[tuple[Node, Read]] = []
        self.stopped_at: Node | None = None  # the first call that needs more than a window
        self.window_cost = 0.0
        self._rewriter, self._like = rewriter, like
        self._whole: dict[Node, Node] = {graph.count: graph.count}
        pixel = tuple(Window.of_edit(length, side) for length in graph.image.shape[2:])
        self._cones = {graph.image: Cone(self.colours, pixel)}

        self._count = graph.count
        self._varying = {graph.image}
        nodes = in_order([graph.output])
        self._users = users_of(nodes)
        for node in nodes:
            # `new_zeros` and its like take only the type from their input.
            if not self._varying.isdisjoint(node.inputs) and not node.name.startswith("new_"):
                self._varying.add(node)
                self._plan(node)
        self.output = self._as_whole(graph.output)

    def _plan(self, node: Node) -> None:
        before = self._rewriter.cost
        planned = self._windowed(node)
        self.window_cost += self._rewriter.cost - before
        if isinstance(planned, Cone):
            planned.values.shape = node.shape  # only compared, to see which calls broadcast
            self._cones[node] = planned
        elif planned is not None:
            self._whole[node] = planned
        elif self._flattened(node) is None:  # or a linear layer may yet do without it
            self._as_whole(node)

    def _windowed(self, node: Node) -> Cone | Node | None:
        source = next(source for source in node.inputs if source in self._varying)
        if node.name == "linear" and source not in self._cones:
            return self._linear(node)
        if source not in self._cones or all(w.is_whole for w in self._cones[source].windows):
            return None
        if (cone := self._packed(node, source) or self._same_positions(node, source)) is not None:
            return cone
        if self._cones[source].axes == NCHW and len(source.shape) == 4:
            if isinstance(node.op, Conv):
                return self._conv(node, node.op)
            if isinstance(node.op, Pool):
                return self._pool(node, node.op)
            if node.op is global_mean:
                return self._global_mean(node)
            if (sources := locality.rearrangement(node)) is not None:
                return self._rearrange(node, sources)
        if node.name not in ("", "flatten", "reshape") and all(map(self._cones.get, node.inputs)):
            self.stopped_at = self.stopped_at or node
        return None

    # Calls that keep positions apart run as they are, on windows.

    def _same_positions(self, node: Node, source: Node) -> Cone | None:
        first = self._cones[source]
        if node.op is pick:
            return Cone(node.rewired(lambda _: first.values), first.windows, first.axes)
        if locality.regroups_channels(node, first.axes):
            shape = [-1, *node.shape[1:-2], *first.size]
            unpacked = self._on_windows(source, first.windows)
            values = self._call(torch.reshape, input=unpacked, shape=shape)
            return Cone(values, first.windows, (len(shape) - 2, len(shape) - 1))
        node = self._with_constant_maps(node, first.axes)
        cones = [self._cones.get(item) for item in node.inputs if item in self._varying]
        kinds = {_kind_of_map(item, first.axes) for item in node.inputs}
        if len(kinds) > 1 or any(cone is None or cone.axes != first.axes for cone in cones):
            return None
        if (axes := locality.axes_after(node, first.axes, len(source.shape))) is None:
            return None
        windows = first.windows
        if len(cones) > 1:
            windows = tuple(map(union, zip(*(cone.windows for cone in cones if cone), strict=True)))

        def window_of(item: Node) -> Node:
            if item in self._varying:
                return self._on_windows(item, windows)
            return self._clean(item, windows, False, first.axes)

        self._rewriter.charge(node, math.prod(window.size / window.length for window in windows))
        return Cone(node.rewired(window_of), windows, axes)

    def _packed(self, node: Node, source: Node) -> Cone | None:
        """A chain of 1x1 convolutions and activations runs on the reached cells alone."""
        cone = self._cones[source]
        if cone.axes != NCHW or not locality.suits_packed_cells(node):
            return None
        if cone.places is None:
            if not self._packing_pays(node, cone.windows):
                return None
            packing = sparse.Packing(cone.windows)
            values = self._call(packing.pack, input=cone.values, batch=self.batch)
            cone = Cone(values, cone.windows, places=self._call(packing.places, batch=self.batch))
        self._rewriter.charge(node, math.prod(w.reached.mean() for w in cone.windows))
        if isinstance(conv := node.op, Conv):
            node = self._call(sparse.pointwise, input=source, weight=conv.weight, bias=conv.bias)
        return replace(cone, values=node.rewired(lambda _: cone.values))

    def _packing_pays(self, node: Node, windows: Windows) -> bool:
        if not isinstance(node.op, Conv):
            return False
        chain = [node]
        while len(users := self._users[chain[-1]]) == 1 and locality.suits_packed_cells(users[0]):
            chain += users
        # Unpacking needs the clean map, which only these layers have in the cache anyway.
        if not all(isinstance(user.op, Conv | Pool) or user.op is global_mean for user in users):
            return False
        weights = sum(link.op.weight.numel() for link in chain if isinstance(link.op, Conv))
        unreached = 1 - math.prod(window.is_reached.mean() for window in windows)
        return bool(unreached * weights > MEMORY_COST * node.first.shape[1])

    def _with_constant_maps(self, node: Node, axes: Axes) -> Node:
        """A constant that varies by position, such as a mean image, is cached like any map."""
        args = dict(node.args)
        for name, value in args.items() if locality.is_pointwise(node) else ():
            if isinstance(value, torch.Tensor) and not locality.is_uniform(
                value, axes, len(node.shape)
            ):
                spread = {"constant": value, "count": self._count, "shape": node.shape}
                args[name] = Node(_for_each_image, spread, node.shape)
        return Node(node.op, args, node.shape)

    def _on_windows(self, node: Node, windows: Windows) -> Node:
        cone = self._cones[node]
        if cone.places is None and all(map(Window.matches, cone.windows, windows)):
            return cone.values
        return self._patch(node, [window.cells for window in windows])

    # Calls that mix neighbouring positions.

    def _conv(self, node: Node, conv: Conv) -> Cone | None:
        """Filtering only the change touches fewer cells, but needs the clean output cached."""
        source = node.first
        before = self._cones[source].windows
        after = tuple(map(Window.after, before, conv.footprints, node.shape[2:]))
        spread = tuple(map(Window.spread, before, conv.footprints, node.shape[2:]))
        is_thin = source.shape[1] <= _THIN and conv.groups == 1
        if conv.has_unit_stride and all(window.size < window.length for window in spread):
            full = conv.padded(*(step.extent - 1 for step in conv.footprints))
            if not is_thin:
                layer = self._rewriter.conv(full, self._cones[source].size)
                return self._add_change(node, layer, spread)
            # A thin layer is cheap to recompute, so its output must earn its place in the cache.
            stored = math.prod(node.shape[1:]) * MEMORY_COST / _CANDIDATES_PER_IMAGE
            if _area(before) == 1 and stored < _area(after) * conv.weight.numel():
                self._rewriter.cost += _area(spread) * node.shape[1] * MEMORY_COST
                return self._add_change(node, ImpulseConv(full), spread)
        if conv.is_matrix_product and not conv.has_unit_stride and not is_thin:
            by_taps = sparse.SparseConv(conv, before, after)
            if by_taps.cost < MUST_COST * _area(after) * conv.weight.numel():
                self._rewriter.cost += by_taps.cost
                total, change = self._clean(node, after, False), self._difference(source)
                values = self._call(by_taps.add_to, total=total, input=change, batch=self.batch)
                return Cone(values, after)
        if all(window.is_whole for window in after):
            return None
        cells = list(map(Window.inputs, after, conv.footprints))
        layer = self._rewriter.conv(conv.padded(0, 0), (cells[0].shape[1], cells[1].shape[1]))
        patch = self._patch(source, cells, by_position=isinstance(layer, WinogradConv))
        return Cone(self._call(layer, input=patch), after)

    def _add_change(
        self, node: Node, layer: Conv | ImpulseConv | WinogradConv, windows: Windows
    ) -> Cone:
        by_position = isinstance(layer, WinogradConv)
        total = self._clean(node, windows, by_position)
        change = self._change(node.first, by_position)
        return Cone(self._call(layer.add_to, total=total, input=change), windows)

    def _pool(self, node: Node, pool: Pool) -> Cone | None:
        source = node.first
        windows = tuple(
            map(Window.after, self._cones[source].windows, pool.footprints, node.shape[2:])
        )
        cells = list(map(Window.inputs, windows, pool.footprints))
        if pool.is_max:
            patch = self._patch(source, cells, off_map=-math.inf)
            return Cone(self._call(pool.maxima, input=patch), windows)
        patch = self._patch(source, cells)
        assert isinstance(patch.op, Read)
        sums = self._call(patch.op.sums, footprints=pool.footprints, **patch.args)
        # An average divides by less at the border, or not, as its settings have it.
        # Its answer on a map of ones, over the number of ones under each cell, tells.
        means = pool.whole(torch.ones(1, 1, *source.shape[2:], dtype=torch.float64))[0, 0]
        down, across = map(_cells_covered, pool.footprints, source.shape[2:], node.shape[2:])
        shares = means.numpy() / np.outer(down, across)
        factors = shares[:, 0][windows[0].cells], (shares[0] / shares[0, 0])[windows[1].cells]
        return Cone(self._call(Weigh(factors, self._like), input=sums, batch=self.batch), windows)

    def _rearrange(self, node: Node, sources: list[Ints]) -> Cone:
        before = self._cones[node.first].windows
        windows = tuple(w.through(s[:, None]) for w, s in zip(before, sources, strict=True))
        cells = [s[w.cells] for w, s in zip(windows, sources, strict=True)]
        return Cone(self._patch(node.first, cells, off_map=node.args.get("value") or 0.0), windows)

    # Linear calls over the whole map add the window's change to their cached result.

    def _global_mean(self, node: Node) -> Node:
        area = math.prod(node.first.shape[2:])

        def add_mean(total: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
            return total.add_(change.sum((2, 3), keepdim=True), alpha=1 / area)

        return self._add_to_cached(node, add_mean, change=self._change(node.first))

    def _flattened(self, node: Node) -> Node | None:
        """The (N, C, H, W) map, with a small window, that `node` flattens for a linear layer."""
        if node.name not in ("flatten", "reshape"):
            return None
        source = node.inputs[0]
        cone = self._cones.get(source)
        if cone is None or cone.axes != NCHW or len(source.shape) != 4:
            return None
        small = math.prod(cone.size) * _GATHER_PENALTY <= math.prod(source.shape[2:])
        return (
            source if small and node.shape == (CAPTURE_BATCH, math.prod(source.shape[1:])) else None
        )

    def _linear(self, node: Node) -> Node | None:
        is_plain = node.inputs == [node.first] and len(node.shape) == 2
        source = self._flattened(node.first) if is_plain else None
        if source is None:
            return None
        windows, (_, channels, height, width) = self._cones[source].windows, source.shape
        weights = node.args["weight"].T.contiguous()
        down, across = (
            self._like.new_tensor(w.cells.clip(0, w.length - 1), dtype=torch.long) for w in windows
        )
        planes = torch.arange(channels, device=weights.device) * height * width

        def add_product(total: torch.Tensor, change: torch.Tensor, batch: Pixel) -> torch.Tensor:
            cells = down[batch.rows, :, None] * width + across[batch.columns, None]
            picked = (cells[..., None] + planes).flatten(1)
            amounts = change.permute(0, 2, 3, 1).flatten(1)
            product = functional.embedding_bag(
                picked, weights, mode="sum", per_sample_weights=amounts
            )
            return total.add_(product[..., None, None])

        self._rewriter.charge(node, _GATHER_PENALTY * math.prod(w.size / w.length for w in windows))
        total = self._add_to_cached(
            node, add_product, change=self._change(source), batch=self.batch
        )
        return self._call(torch.flatten, input=total, start_dim=1)

    def _add_to_cached(self, node: Node, add: Callable[..., torch.Tensor], **args: Any) -> Node:
        table = self.tables[node] = Table((*node.shape[:2], 1, 1), NCHW)
        origin = [
            np.zeros((len(w.origin), 1), int) for w in next(iter(self._cones.values())).windows
        ]
        read = Read(table, origin, self._like.device)
        total = self._call(add, total=self._call(read, batch=self.batch), **args)
        self.updates.append((total, read))
        return total

    # Reading the cache.

    def _table(self, node: Node, axes: Axes) -> Table:
        if node not in self.tables:
            self.tables[node] = Table(node.shape, axes)
        return self.tables[node]

    def _clean(self, node: Node, windows: Windows, by_position: bool, axes: Axes = NCHW) -> Node:
        cells = [window.cells for window in windows]
        read = Read(self._table(node, axes), cells, self._like.device, by_position)
        return self._call(read, batch=self.batch)

    def _difference(self, node: Node, by_position: bool = False) -> Node:
        windows = self._cones[node].windows
        clean = self._clean(node, windows, by_position)
        return self._call(_subtract_into, values=self._on_windows(node, windows), clean=clean)

    def _change(self, node: Node, by_position: bool = False) -> Node:
        """The window less its clean values, and zero where it overhangs the map."""
        cone, change = self._cones[node], self._difference(node, by_position)
        if all(window.on_map.all() for window in cone.windows):
            return change
        mask = Weigh([window.on_map for window in cone.windows], self._like)
        return self._call(mask, input=change, batch=self.batch)

    def _patch(
        self, node: Node, cells: Sequence[Ints], by_position: bool = False, off_map: float = 0.0
    ) -> Node:
        """A candidate's values at any coordinates: its own in its window, the cache's outside."""
        cone = self._cones[node]
        table = self._table(node, cone.axes)
        read = Read(table, cells, self._like.device, by_position, cone.windows, off_map)
        return self._call(read, batch=self.batch, values=cone.values, places=cone.places)

    def _as_whole(self, node: Node) -> Node:
        if node not in self._whole:
            if (cone := self._cones.get(node)) is not None:
                whole = self._on_windows(node, tuple(window.whole() for window in cone.windows))
            else:
                whole = self._rewriter.rewrite(node, self._as_whole)
            self._whole[node] = whole
        return self._whole[node]

    @staticmethod
    def _call(op: Callable[..., Any], **args: Any) -> Node:
        return Node(op, args)

    def map_updates(self) -> list[tuple[Node, Read]]:
        cached = [(node, cone.windows) for node, cone in self._cones.items() if node in self.tables]
        return [
            (
                self._on_windows(node, windows),
                Read(self.tables[node], [w.cells for w in windows], self._like.device),
            )
            for node, windows in cached
        ]


def _area(windows: Windows) -> int:
    return math.prod(window.size for window in windows)


def _kind_of_map(node: Node, axes: Axes) -> tuple[int, ...]:
    """The rank, and the batch, row and column sizes: maps that agree in these line up."""
    return (len(node.shape), *(size for dim, size in enumerate(node.shape) if dim in (0, *axes)))


def _for_each_image(constant: torch.Tensor, count: int, shape: tuple[int, ...]) -> torch.Tensor:
    return constant.expand(count, *shape[1:])


def _subtract_into(values: torch.Tensor, clean: torch.Tensor) -> torch.Tensor:
    return torch.sub(values, clean, out=clean)


def _cells_covered(step: Any, length: int, outputs: int) -> Ints:
    starts = np.arange(outputs) * step.stride - step.padding
    covered: Ints = np.minimum(starts + step.kernel, length) - np.maximum(starts, 0)
    return covered
