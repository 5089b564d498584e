"""Guesses, from the probes so far, which untried corner colour will hurt most, and where."""

import math
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from pixelaudit.attacks.l0.pixel import constants as c
from pixelaudit.attacks.l0.sweep import palette_for
from pixelaudit.oracle.edits import colours_at

# The UCB score is worked out for this many numbers at a time, which stay in a CPU's cache.
_NUMBERS_AT_ONCE = 2**16


class ResponseMap:
    """A response is a probe's gain over the size of its change.

    Harmful pixels cluster, so the map keeps a local mean and a local spread of responses, backed by
    those of the region. Each is a sum of bells, one for each probe, and so a matrix product.
    """

    def __init__(self, images: Tensor, regime: c.Regime) -> None:
        count, height, width, _ = images.shape
        self._images, self._regime, self.palette = images, regime, palette_for(images)
        corners = len(self.palette)

        def planes(*shape: int) -> Tensor:
            return images.new_zeros(count, *shape, height, width, dtype=torch.float32)

        self._sizes = planes(corners)
        # For each corner, sums of weights and of weighted responses: minus infinity once tried.
        self._local = planes(2, corners)
        self._spread, self._region = planes(2), planes(3)
        self._overall = images.new_zeros(count, 2, dtype=torch.float32)  # probes, and their squares
        self.untried = images.new_zeros(count, dtype=torch.long)
        self._optimism = c.OPTIMISM * max(1, height * width / 1024) ** c.OPTIMISM_POWER
        self._likeness = torch.eye(corners, device=images.device).clamp_min(regime.other_corner)
        self._bells = [
            [
                _bells(
                    side,
                    sigma or c.REGION_SIGMA * side,
                    side if sigma is None else c.REACH,
                    images.device,
                )
                for side in (height, width)
            ]
            for sigma in (c.MEAN_SIGMA, c.SPREAD_SIGMA, None)
        ]

    def reset(self, rows: Tensor, jitter: Tensor) -> None:
        """For the new images in these rows. `jitter` has a uniform number for each position."""
        planes = self._images[rows].permute(0, 3, 1, 2).float().div_(255).contiguous()
        sizes = self._size_of(by_corner(planes.square(), (1 - planes).square_()))
        self.untried[rows] = sizes.flatten(1).count_nonzero(1)
        self._local[rows, 0] = c.MEAN_PRIOR
        self._local[rows, 1] = torch.zeros_like(sizes).masked_fill_(sizes == 0, -math.inf)
        self._sizes[rows] = sizes.clamp_min_(1e-9).mul_(1 + c.JITTER * jitter[:, None])
        self._spread[rows] = self._region[rows] = self._overall[rows] = 0

    def sizes_at(self, images: Tensor, positions: Tensor) -> Tensor:
        """(N, Q, corners): how large a change each corner would be."""
        gaps = (colours_at(images, positions)[:, :, None].float() - self.palette) / 255
        return self._size_of(gaps.square_().sum(3))

    def _size_of(self, squared_distances: Tensor) -> Tensor:
        distances = squared_distances.mul_(3 / self.palette.shape[1])
        if self._regime.size_power == 1.5:  # two square roots are far faster than a power
            return (root := distances.sqrt_()).sqrt().mul_(root)
        return distances.pow_(self._regime.size_power / 2)

    def record(self, positions: Tensor, colours: Tensor, gains: Tensor) -> None:
        """Learns from the probes (N, Q) that are corner colours, and new."""
        count, _, corners, _, width = self._local.shape
        local, sizes = self._local.flatten(3), self._sizes.flatten(2)
        is_corner, corner = (colours[:, :, None] == self.palette).all(3).max(2)
        rows, places = torch.arange(count, device=gains.device)[:, None], positions.clamp_min(0)
        is_new = is_corner & (positions >= 0) & (local[rows, 1, corner, places] > -math.inf)
        weights, gains = is_new.float(), gains.where(is_new, 0)
        size = self.sizes_at(self._images, places).gather(2, corner[..., None])[..., 0]
        responses = gains / size.clamp_min(c.SMALLEST_SIZE)
        squares = responses.square() * torch.where(responses > 0, c.HARMFUL_WEIGHT, 1)
        by_colour = (
            torch.stack([weights, responses], 1)[:, :, None] * self._likeness[corner].mT[:, None]
        )
        amounts = (
            by_colour.flatten(1, 2),
            torch.stack([weights, squares], 1),
            torch.stack([weights, responses, squares], 1),
        )
        for sums, amount, (down, across) in zip(
            (self._local, self._spread, self._region), amounts, self._bells, strict=True
        ):
            left = (
                amount[:, :, None] * down[len(down) - 1 - places // width].mT.contiguous()[:, None]
            )
            right = across[width - 1 - places % width]
            sums.view(count, -1, width).baddbmm_(left.flatten(1, 2), right)
        own = c.OWN_POSITION * by_colour
        own[:, 1].masked_fill_((self._likeness[corner] == 1).mT & is_new[:, None], -math.inf)
        local.scatter_add_(3, places[:, None, None].expand_as(own), own)
        fading = torch.where(is_new & (gains == 0), c.DEAD, 1.0)[:, None].expand(-1, corners, -1)
        sizes.scatter_reduce_(2, places[:, None].expand_as(fading), fading, "prod")
        self._overall += torch.stack([weights.sum(1), squares.sum(1)], 1)
        self.untried -= is_new.sum(1)

    def is_tried(self) -> Tensor:
        """(N, corners, H, W)."""
        return self._local[:, 1] == -math.inf

    def best_untried(
        self, count: int, is_free: Tensor, prior: Tensor | None, corner: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The positions and colours of the highest UCB scores, or those of one `corner` (N,)."""
        probes, all_squares = self._overall.unbind(1)
        overall = (all_squares / probes.clamp_min(1)).where(all_squares > 0, 1).view(-1, 1, 1)
        (near, squares), (seen, responses, region_squares) = (
            self._spread.unbind(1),
            self._region.unbind(1),
        )
        region_mean = responses / (seen + c.REGION_MEAN_PRIOR) * c.MEAN_PRIOR
        region_square = (region_squares + c.REGION_SPREAD_PRIOR * overall).div_(
            seen + c.REGION_SPREAD_PRIOR
        )
        variance = squares.add(region_square, alpha=c.SPREAD_PRIOR).div_(near + c.SPREAD_PRIOR)
        bonus = variance.sqrt_().mul_(self._optimism / math.sqrt(c.CERTAINTY))
        terms = [*self._local.unbind(1), self._sizes, region_mean[:, None], bonus[:, None]]
        terms += [] if prior is None else [prior]
        if corner is not None:
            rows = torch.arange(len(corner), device=corner.device)
            own = (term[rows, corner % term.shape[1]][:, None] for term in terms)
            positions = best_apart(_ucb(*own)[:, 0], count, is_free)
            return positions, self.palette[corner][:, None].expand(-1, positions.shape[1], -1)
        step = len(bonus) if bonus.is_cuda else max(_NUMBERS_AT_ONCE // self._sizes[0].numel(), 1)
        parts = zip(*(torch.split(term, step) for term in terms), strict=True)
        positions = best_apart(torch.cat([_ucb(*part).amax(1) for part in parts]), count, is_free)
        places = positions.clamp_min(0)[:, None]
        picked = (t.flatten(2).gather(2, places.expand(-1, t.shape[1], -1)) for t in terms)
        return positions, self.palette[_ucb(*picked).argmax(1)]


def _ucb(
    weights: Tensor, responses: Tensor, sizes: Tensor, region_mean: Tensor, bonus: Tensor,
    prior: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """An optimistic guess at each gain: the mean response and a bonus, times the change's size."""
    scores = (responses + region_mean).div_(weights)
    scores.addcdiv_(bonus, (weights + (1 / c.CERTAINTY - c.MEAN_PRIOR)).sqrt_()).mul_(sizes)
    return scores if prior is None else scores.mul_(prior)


def _bells(length: int, sigma: float, reach: int, device: torch.device) -> Tensor:
    """(length, length), without the memory for it. Row i has its peak at `length - 1 - i`."""
    offsets = torch.arange(1 - length, length, device=device)
    return ((offsets / sigma).square().mul(-0.5).exp() * (offsets.abs() <= reach)).unfold(
        0, length, 1
    )


def by_corner(at_zero: Tensor, at_full: Tensor) -> Tensor:
    """(N, corners, H, W): sums over the channels (N, C, H, W) of one term or the other."""
    ends = torch.stack([at_zero, at_full], 2).unbind(1)
    return reduce(lambda sums, end: (sums[:, :, None] + end[:, None]).flatten(1, 2), ends)


def is_peak(scores: Tensor) -> Tensor:
    """Where none of the eight neighbours in (N, H, W) has a higher score."""
    padded = functional.pad(scores, (1, 1, 1, 1), value=-math.inf)
    rows = padded[:, :-2].maximum(padded[:, 1:-1]).maximum(padded[:, 2:])
    return scores >= rows[:, :, :-2].maximum(rows[:, :, 1:-1]).maximum(rows[:, :, 2:])


def best_apart(scores: Tensor, count: int, is_free: Tensor) -> Tensor:
    """The free positions of the best scores (N, H, W), few of them side by side."""
    scores = scores.where(is_free.view_as(scores), -math.inf)
    return best_positions(scores.where(is_peak(scores), scores * c.CROWDING).flatten(1), count)[1]


def best_positions(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest of the scores (N, positions) and their positions, with -1 for minus infinity."""
    values, positions = scores.topk(min(count, scores.shape[1]))
    return values, positions.where(values > -math.inf, -1)
