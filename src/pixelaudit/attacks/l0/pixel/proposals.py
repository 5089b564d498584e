"""The probes that do not come from the UCB score: the grid, shades, and the gradient's own."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pixelaudit.attacks.l0.pixel import constants as c
from pixelaudit.attacks.l0.pixel.response_map import ResponseMap, by_corner
from pixelaudit.oracle.batch import Streams

Probes = tuple[Tensor, Tensor]  # positions (N, Q), with -1 for none, and colours (N, Q, C)


def grid_shape(height: int, width: int, count: int) -> tuple[int, int]:
    down = min(max(round(math.sqrt(count * height / width)), 1), count, height)
    # Of two near squares, the one that leaves fewer probes over.
    down = max((down, max(down - 1, 1)), key=lambda rows: rows * min(count // rows, width))
    return down, min(count // down, width)


def grid(images: Tensor, shape: tuple[int, int], responses: ResponseMap, random: Streams) -> Probes:
    """A large change in each of some equal cells, in random order."""
    (down, across), (_, height, width, _) = shape, images.shape
    cells = random.uniform(down * across).argsort(1)
    places = []
    for cell, side, count in ((cells // across, height, down), (cells % across, width, across)):
        start, end = cell * side // count, (cell + 1) * side // count
        places.append(start + (random.uniform(down * across) * (end - start)).long())
    positions = places[0] * width + places[1]
    sizes = responses.sizes_at(images, positions)
    return positions, responses.palette[
        (sizes * (0.3 + random.uniform(*sizes.shape[1:]))).argmax(2)
    ]


def shades(parents: Probes, count: int, random: Streams, rows: Tensor) -> Probes:
    """The best positions, with their best colour moved along a channel or two."""
    draws = random.uniform(count, 8, rows=rows)
    ranks = (draws[..., 0].log() / math.log(c.PARENT_DECAY)).long()
    ranks %= (parents[0] >= 0).sum(1, keepdim=True).clamp_min(1)
    channels = parents[1].shape[2]
    old = new = parents[1].gather(1, ranks[..., None].expand(-1, -1, channels)).float()
    steps = (
        torch.special.ndtri(draws[..., 1:3])
        * new.new_tensor(c.SHADE_STEPS)[(draws[..., 3:5] * 3).long()]
    )
    steps[..., 1] *= draws[..., 5] < c.DOUBLE_STEPS
    moved = (draws[..., 6:] * channels).long()
    for turn in range(2):
        step, channel = steps[..., turn, None].round(), moved[..., turn, None]
        value = new.gather(2, channel)
        # From an end of the range, a step can only go inwards.
        step = step.abs().where(value == 0, -step.abs().where(value == 255, -step))
        new = new.scatter(2, channel, (value + step).clamp_(0, 255))
    return parents[0].gather(1, ranks).where((new != old).any(2), -1), new.byte()


def from_gradient(images: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Each corner's gain by a straight line, and a factor for its UCB score: (N, corners, H, W).

    A gradient is a poor guide to a change as large as ours, so the factor is a mild one.
    """
    slopes, planes = gradient.permute(0, 3, 1, 2), images.permute(0, 3, 1, 2).float()
    predicted = by_corner(slopes * planes, slopes * (planes - 255))
    steepness = functional.avg_pool2d(
        slopes.abs().sum(1, keepdim=True), 3, 1, 1, count_include_pad=False
    )
    steepness = steepness.clamp_min_(1e-20)
    lean = 1 + c.LEAN * (predicted / (255 * steepness)).tanh()
    relative = steepness / steepness.mean((2, 3), keepdim=True)
    return predicted, lean * (relative + c.STEEPNESS_FLOOR) ** c.STEEPNESS_POWER


def first_of(probes: Probes, counts: Tensor) -> Probes:
    """Each image keeps its first `counts` columns."""
    positions, colours = probes
    columns = torch.arange(positions.shape[1], device=positions.device)
    return positions.where(columns < counts[:, None], -1), colours


def merged(groups: list[Probes], counts: Tensor, width: int) -> Probes:
    """Each image's first `counts` probes, from the groups in turn."""
    positions, colours = (torch.cat(parts, 1) for parts in zip(*groups, strict=True))
    order = (positions < 0).byte().argsort(dim=1, stable=True)[:, :width]
    picked = colours.gather(1, order[..., None].expand(-1, -1, colours.shape[2]))
    return first_of((positions.gather(1, order), picked), counts)
