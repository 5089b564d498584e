"""Views of an image: some lattices are masked, and filled in from the others alone."""

from functools import lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from pixelaudit.core.arrays import Flags, Floats, Ints
from pixelaudit.core.lattices import Lattices

_RADIUS, _NEIGHBOURS, _GREY = 3, 12, 128
# Whole grey levels times multiples of this add up exactly in float32, in any order.
_WEIGHT_STEP = 2.0**-10
_OFFSETS = np.array(
    sorted(product(range(-_RADIUS, _RADIUS + 1), repeat=2), key=lambda at: np.dot(at, at))
)


class Views(nn.Module):
    sources: Tensor  # (neighbours, views, holes): the positions that each hole is filled from
    weights: Tensor
    layout: Tensor  # (views, positions): a position itself, or its hole's place after them all

    def __init__(self, height: int, width: int, lattices: Lattices) -> None:
        super().__init__()
        members = lattices.of_positions(height, width)
        masks = lattices.masks()[:, members]
        shape = _NEIGHBOURS, len(masks), max(masks.sum((1, 2)).max(), 1)
        sources, weights = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        layout = np.tile(np.arange(height * width, dtype=np.int32), (len(masks), 1))
        for view, mask in enumerate(masks):
            if not mask.any():
                continue
            holes = np.flatnonzero(mask)
            sources[:, view, : len(holes)], weights[:, view, : len(holes)] = _fill(mask, members)
            layout[view, holes] = height * width + np.arange(len(holes))
        for name, table in (("sources", sources), ("weights", weights), ("layout", layout)):
            self.register_buffer(name, torch.from_numpy(table))

    def forward(self, images: Tensor, chosen: Tensor | slice = slice(None)) -> Tensor:
        """(N, views, H, W, C), for float images (N, H, W, C). Gradients pass through rounding."""
        _, height, width, channels = images.shape
        flat, layout = images.flatten(1, 2), self.layout[chosen]
        centred, views, holes = flat - _GREY, len(layout), self.sources.shape[2]
        fill = flat.new_full((), _GREY)
        for sources, weights in zip(self.sources[:, chosen], self.weights[:, chosen], strict=True):
            fill = fill + centred.index_select(1, sources.flatten()) * weights.reshape(-1, 1)
        fill = fill.clamp(0, 255)
        fill = fill.detach().round() + (fill - fill.detach())
        starts = holes * torch.arange(views, device=layout.device)[:, None]
        places = layout + starts * (layout >= height * width)
        filled = torch.cat([flat, fill], 1).index_select(1, places.flatten())
        return filled.reshape(-1, views, height, width, channels)


@lru_cache(maxsize=4)
@torch.inference_mode(False)  # tables made in that mode would block gradients
def views_for(height: int, width: int, lattices: Lattices, device: torch.device) -> Views:
    return Views(height, width, lattices).to(device)


def _fill(mask: Flags, members: Ints) -> tuple[Ints, Floats]:
    """Sources and weights (neighbours, holes). A masked position never has any weight."""
    height, width = mask.shape
    rows, columns = np.nonzero(mask)
    # Holes of one lattice have the same surroundings, unless a border is near.
    borders = np.minimum([rows, columns, height - 1 - rows, width - 1 - columns], _RADIUS)
    kinds = np.ravel_multi_index((members[mask], *borders), (members.max() + 1, *[_RADIUS + 1] * 4))
    _, first, kind = np.unique(kinds, return_index=True, return_inverse=True)
    around = np.column_stack([rows, columns])[first, None] + _OFFSETS + _RADIUS
    is_visible = np.pad(~mask, _RADIUS)[around[..., 0], around[..., 1]]
    nearest = np.argsort(~is_visible, kind="stable")[:, :_NEIGHBOURS]
    is_used = np.take_along_axis(is_visible, nearest, 1)
    steps = _OFFSETS[nearest] @ [width, 1] * is_used
    weights = _kriging_weights(_OFFSETS[nearest], is_used)
    return ((rows * width + columns)[:, None] + steps[kind]).T, weights[kind].T


def _kriging_weights(offsets: Ints, is_used: Flags) -> Floats:
    """The linear estimate with the least expected error. With no neighbour, a hole stays grey."""
    to_hole = _variogram(offsets)
    between = _variogram(offsets[:, :, None] - offsets[:, None])
    covariance = to_hole[:, :, None] + to_hole[:, None] - between  # of differences from the hole
    covariance = np.where(is_used[:, :, None] & is_used[:, None], covariance, np.eye(_NEIGHBOURS))
    weights = np.linalg.solve(covariance, is_used[..., None].astype(float))[..., 0]
    weights /= np.maximum(weights.sum(1, keepdims=True), 1e-9)
    weights = np.rint(weights / _WEIGHT_STEP) * _WEIGHT_STEP * is_used
    weights[:, 0] += (1 - weights.sum(1)) * is_used[:, 0]  # so that a flat area stays as it is
    return np.asarray(weights, np.float32)


def _variogram(gaps: Ints) -> Floats:
    """How a photograph's values differ across these gaps: a Matern term and a slower drift."""
    correlation = ((1 + np.abs(gaps)) * np.exp(-np.abs(gaps))).prod(-1)
    return np.asarray(1 - correlation + 0.05 * np.linalg.norm(gaps, axis=-1) ** 1.5)
