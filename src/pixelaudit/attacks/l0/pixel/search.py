"""A greedy swap search, which improves each image's set of pixels one at a time.

All but one of the pixels form the base, and each query tries a last one on top of it. That keeps
every query a one-pixel edit of a cached image. Every few rounds the best newcomer joins the base,
and its least useful pixel leaves.
"""

import math

import torch
from torch import Tensor

from pixelaudit.attacks.l0.pixel import constants as c
from pixelaudit.attacks.l0.pixel import proposals
from pixelaudit.attacks.l0.pixel.early_stopping import EarlyStopping
from pixelaudit.attacks.l0.pixel.proposals import Probes, first_of
from pixelaudit.attacks.l0.pixel.response_map import (
    ResponseMap,
    best_apart,
    best_positions,
    is_peak,
)
from pixelaudit.attacks.l0.sweep import set_pixels
from pixelaudit.core.logits import UNDERFLOW_DEPTH
from pixelaudit.core.outcome import StopReason
from pixelaudit.oracle.batch import Batch, Streams
from pixelaudit.oracle.edits import colours_at, differing
from pixelaudit.oracle.oracle import Oracle


class SwapSearch:
    """Each tensor has a row for each image. A gain is how far a probe lowered the loss."""

    def __init__(
        self, oracle: Oracle, batch: Batch, is_one_pixel: bool, is_guided: bool, effort: int
    ) -> None:
        """`effort` is how many queries the search is meant to take at most."""
        self._oracle, self._batch, images = oracle, batch, batch.images
        self._is_one_pixel, self._is_guided = is_one_pixel, is_guided
        count, height, width, channels = images.shape
        regime = c.ONE_PIXEL if is_one_pixel else c.SEVERAL_PIXELS
        wide = 0 if is_guided else min(effort // 3, height * width // c.POSITIONS_PER_GRID_PROBE)
        self._grid_shape = proposals.grid_shape(height, width, max(regime.grid_probes, wide))
        self._grid_rounds = math.ceil(math.prod(self._grid_shape) / c.PROBES_PER_ROUND)
        self._map, self.stopping = ResponseMap(images, regime), EarlyStopping(images, effort)

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return images.new_zeros(count, *shape, dtype=dtype)

        cells = self._grid_rounds * c.PROBES_PER_ROUND
        self._grid = zeros(cells, dtype=torch.long) - 1, zeros(cells, channels, dtype=torch.uint8)
        self._rounds, self._rounds_here, self._probes, self._retry = (
            zeros(dtype=torch.long) for _ in range(4)
        )
        self._guided_at = zeros(dtype=torch.long)  # the round of its last gradient
        self._noise, self._closest_here = zeros(), zeros()
        self._base, self._level = images.clone(), zeros()  # its loss, or NaN until it is known
        self._is_in_base = zeros(height * width, dtype=torch.bool)
        # Each position's best colour, with its gain: on this base, or on an earlier one.
        self._colours = torch.zeros_like(images)
        self._fresh, self._stale = zeros(height * width), zeros(height * width)
        self._predicted = self._prior = zeros(0)

    def start(self, rows: Tensor) -> None:
        """For the new images in these rows."""
        if not len(rows):
            return
        batch = self._batch
        images, logits, random = (
            batch.images[rows],
            batch.logits[rows],
            Streams(~batch.random.keys[rows]),
        )
        self._map.reset(rows, random.uniform(*images.shape[1:3]))
        for kept, new in zip(
            self._grid, proposals.grid(images, self._grid_shape, self._map, random), strict=True
        ):
            kept[rows, : new.shape[1]] = new
        matters = logits >= logits.amax(1, keepdim=True) - UNDERFLOW_DEPTH
        self._noise[rows] = c.NOISE * (logits * matters).abs().amax(1).float()
        self._rounds[rows] = self._rounds_here[rows] = self._probes[rows] = 0
        self._guided_at[rows] = -c.ROUNDS_PER_GRADIENT
        self._fresh[rows] = self._stale[rows] = -math.inf
        self._base[rows], self._is_in_base[rows] = images, False
        self._retry[rows], self._closest_here[rows] = -1, math.inf
        margins = batch.criterion.margin(batch.logits)
        self._level[rows] = self._loss(batch.logits, margins)[rows]
        self.stopping.reset(rows, margins[rows])
        if batch.shared:
            self._recall(rows)

    def round(self, pixels: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Probes]:
        """One call, about images with up to `pixels` changed, for a mask of rows.

        Returns the base images, and the margins of the probes on them.
        """
        oracle, batch = self._oracle, self._batch
        rows = rows & oracle.active
        if not self._is_one_pixel:
            self._swap(pixels, rows & (self._rounds >= self._grid_rounds))
        if self._is_guided:
            # A few more pixels hardly change the gradient, but many do.
            is_old = self._rounds >= self._guided_at + c.ROUNDS_PER_GRADIENT
            is_old |= pixels >= c.MANY_PIXELS
            if (due := rows & (self._rounds_here == 0) & is_old).any():
                self._follow_gradient(due)
                self._guided_at = self._rounds.where(due, self._guided_at)
        positions, colours = self._propose(pixels, rows)
        oracle.stop(rows & (positions[:, 0] < 0), StopReason.TRIED_ALL)
        if self._is_one_pixel:
            logits, margins = oracle.scores_of_edits(None, positions, colours)
            self._learn((positions, colours), self._loss(logits, margins), margins)
            asked = positions, colours
        else:
            # Setting a pixel to the colour that it has asks for the base itself.
            itself = torch.where(rows & self._level.isnan(), 0, -1)[:, None]
            asked = torch.cat([itself, positions], 1), torch.cat([self._base[:, 0, :1], colours], 1)
            logits, margins = oracle.scores_of_edits(self._base, *asked)
            losses = self._loss(logits, margins)
            self._level = losses[:, 0].where(itself[:, 0] == 0, self._level)
            self._learn((positions, colours), losses[:, 1:], margins[:, 1:])
        self._rounds += rows
        self._rounds_here += rows
        if batch.shared:
            self._remember(asked, logits, margins)
        return self._base, margins, asked

    def _loss(self, logits: Tensor, margins: Tensor) -> Tensor:
        """A lone pixel must beat one rival. Several do better to press on the others too."""
        if self._is_one_pixel:
            return margins.float()
        return ((margins + self._batch.criterion.log_odds(logits)) / 2).float()

    def _learn(self, probes: Probes, losses: Tensor, margins: Tensor, effort: float = 1) -> None:
        is_asked = margins < math.inf
        positions, colours = probes[0].where(is_asked, -1), probes[1]
        gains = (self._level[:, None] - losses).nan_to_num_(0, 0, 0).clamp_(-1e6, 1e6)
        gains = gains.where(gains.abs() > self._noise[:, None], 0)
        self._map.record(positions, colours, gains)
        self.stopping.observe(margins, gains, effort)
        self._probes += is_asked.sum(1)
        self._closest_here = self._closest_here.minimum(margins.amin(1).float())
        places = positions.clamp_min(0)
        if not self._is_one_pixel:
            # A colour that did better on an earlier base keeps its place until it is tried again.
            is_again = (colours_at(self._colours, places) == colours).all(2)
            is_asked = is_asked & (is_again | (gains > c.STALE * self._stale.gather(1, places)))
            self._stale.scatter_reduce_(
                1, places, torch.where(is_asked, -math.inf, math.inf), "amin"
            )
        self._fresh.scatter_reduce_(1, places, gains.where(is_asked, -math.inf), "amax")
        is_best = is_asked & (gains == self._fresh.gather(1, places))
        set_pixels(self._colours, positions.where(is_best, -1), colours)

    def _propose(self, pixels: Tensor, rows: Tensor) -> Probes:
        counts = (c.TURNOVER * pixels).round().long().clamp_min(c.PROBES_PER_ROUND) * rows
        width = c.PROBES_PER_ROUND if self._is_one_pixel else max(int(counts.max()), 1)
        is_free, has_corners = ~self._is_in_base, self._map.untried > 0
        is_opening = self._rounds < self._grid_rounds
        groups = []
        if not self._is_one_pixel:
            retry, self._retry = self._retry[:, None], self._retry.where(~rows, -1)
            stale = self._stale.where(is_free, -math.inf)
            favourites = best_positions(stale, width // 2 + 1)[1]
            favourites = favourites.where(favourites != retry, -1)
            groups += [
                self._known(retry),
                first_of(self._known(favourites), torch.where(has_corners, 1, counts // 2)),
            ]
        shares = self._share_of_shades(has_corners) * ~is_opening
        if (wanted := (counts * shares).round().long()).any():
            parents = best_positions(self._fresh.where(is_free, -math.inf), c.SHADE_PARENTS)[1]
            drawn = proposals.shades(
                self._known(parents), int(wanted.max()), self._batch.random, wanted > 0
            )
            groups.append(first_of(drawn, wanted))
        has_turn = (self._probes >= c.TURN_AFTER) & (self._rounds % c.TURN_EVERY == 0) & rows
        if self._is_one_pixel and has_turn.any():
            groups.append(first_of(self._in_one_colour(width, is_free), counts * has_turn))
        if self._is_guided:
            predicted, corners = self._predicted.masked_fill(self._map.is_tried(), -math.inf).max(1)
            steep = best_apart(predicted, width, is_free)
            colours = self._map.palette[corners.flatten(1).gather(1, steep.clamp_min(0))]
            groups.append(first_of((steep, colours), (c.STEEP_SHARE * counts).round()))
            is_free = is_free.scatter(
                1, groups[-1][0].where(groups[-1][0] >= 0, steep[:, :1]).clamp_min(0), False
            )
        cells = (self._rounds % self._grid_rounds * c.PROBES_PER_ROUND)[:, None]
        index = (
            torch.arange(len(cells), device=cells.device)[:, None],
            cells + torch.arange(c.PROBES_PER_ROUND, device=cells.device),
        )
        groups.append(first_of((self._grid[0][index], self._grid[1][index]), counts * is_opening))
        if (rows & ~is_opening).any():
            best = self._map.best_untried(width, is_free, self._prior if self._is_guided else None)
            groups.append(first_of(best, counts * ~is_opening))
        return proposals.merged(groups, counts, width)

    def _in_one_colour(self, count: int, is_free: Tensor) -> Probes:
        """Each corner gets its turn: the UCB score alone can neglect the one that would win."""
        corner = self._rounds // c.TURN_EVERY % len(self._map.palette)
        return self._map.best_untried(count, is_free, None, corner)

    def _known(self, positions: Tensor) -> Probes:
        return positions, colours_at(self._colours, positions)

    def _share_of_shades(self, has_corners: Tensor) -> Tensor:
        best, closest = self._fresh.amax(1), self._closest_here
        near, very_near = c.SHADE_SHARES
        shares = torch.where(closest < c.VERY_NEAR * best, very_near, near)
        return (shares * ((self._probes >= c.SHADES_AFTER) & (closest <= best))).where(
            has_corners, 2
        )

    def _follow_gradient(self, due: Tensor) -> None:
        batch = self._batch
        delta = self._base - batch.clean
        gradient = self._oracle.value_and_grad(delta, batch.criterion.margin, due).gradient
        predicted, prior = proposals.from_gradient(batch.images[due], gradient[due])
        if not self._prior.numel():
            self._predicted, self._prior = prior.new_ones(2, len(batch), *prior.shape[1:])
        self._predicted[due], self._prior[due] = predicted, prior

    def _swap(self, pixels: Tensor, rows: Tensor) -> None:
        """The best probes join each base that has room, or has had its rounds."""
        in_base = self._is_in_base.sum(1)
        room = (pixels - 1 - in_base).clamp_min(0)
        has_stayed = (in_base > 0) & (
            self._rounds_here >= torch.where(pixels < c.MANY_PIXELS, 2, 1)
        )
        if not (rows := rows & ((room > 0) | has_stayed) & (self._rounds_here > 0)).any():
            return
        most = (c.TURNOVER * pixels).round().long().clamp_min(1) * rows
        values = self._fresh.maximum(c.STALE * self._stale)
        is_useful = (values > 0) & ~self._is_in_base
        # The best on this very base goes first, and always gets in.
        top, first = self._fresh.where(is_useful, 0).max(1, keepdim=True)
        order = values.where(is_useful, -math.inf)
        order.scatter_reduce_(1, first, torch.where(top > 0, math.inf, -math.inf), "amax")
        # Neighbours often do the same harm, so their gains do not add up.
        is_apart = is_peak(order.view(self._base.shape[:3])).flatten(1)
        arrivals = best_positions(order.where(is_apart, -math.inf), int(most.max()))[1]
        gains = values.gather(1, arrivals.clamp_min(0))
        # While a pixel is in the base, its stale gain is what it was worth when it joined.
        worth, weakest = best_positions(
            (-self._stale).where(self._is_in_base, -math.inf), 2 * int(most.max()) + 4
        )
        luck = (c.LEAVING_SIGMA * self._batch.random.normal(weakest.shape[1], rows=rows)).exp()
        weakest, _ = first_of((weakest, weakest), 2 * most + 4)
        turns = torch.arange(arrivals.shape[1], device=rows.device)
        queue = (
            (worth * luck)
            .where(weakest >= 0, -math.inf)
            .argsort(dim=1, descending=True, stable=True)
        )
        queue = queue.gather(1, (turns - room[:, None]).clamp_min(0))
        leaving, fits = weakest.gather(1, queue), turns < room[:, None]
        is_better = (leaving >= 0) & ((turns == 0) | (gains > -worth.gather(1, queue)))
        enters = ((arrivals >= 0) & (turns < most[:, None]) & (fits | is_better)).cumprod(1).bool()
        self._outdate(enters[:, 0])
        self._move(arrivals.where(enters, -1), enters=True)
        self._move(leaving.where(enters & ~fits, -1), enters=False)

    def _outdate(self, rows: Tensor) -> None:
        """For a mask of rows whose base is about to change."""
        self._stale = self._stale.maximum(
            self._fresh.where(rows[:, None] & ~self._is_in_base, -math.inf)
        )
        self._fresh[rows], self._level[rows] = -math.inf, math.nan
        self._rounds_here[rows], self._closest_here[rows] = 0, math.inf

    def _move(self, positions: Tensor, enters: bool) -> None:
        """Into the base or out of it. The first to leave is tried again on the new base."""
        source = self._colours if enters else self._batch.images
        set_pixels(self._base, positions, colours_at(source, positions))
        rows, columns = (positions >= 0).nonzero().T
        self._is_in_base[rows, positions[rows, columns]] = enters
        if not enters:
            first = positions.gather(1, (positions >= 0).byte().argmax(1, keepdim=True))[:, 0]
            self._retry = first.where(first >= 0, self._retry)

    def shrink(self, rows: Tensor, examples: Tensor, worth: Tensor) -> None:
        """Goes on from examples, for a mask of rows, to look for ones with a pixel fewer.

        `worth` has the margin that each pixel is worth, where that is known, and NaN elsewhere.
        """
        self._outdate(rows)
        is_set = differing(examples, self._batch.images) & rows[:, None]
        self._base[rows], self._is_in_base[rows] = examples[rows], is_set[rows]
        self._colours.flatten(1, 2)[is_set] = examples.flatten(1, 2)[is_set]
        self._stale[is_set] = worth.where(~worth.isnan(), self._stale.clamp_min(0))[is_set]
        weakest = best_positions((-self._stale).where(is_set, -math.inf), 2)[1]
        self._move(weakest.flip(1), enters=False)
        self.stopping.renew(rows)

    def _remember(self, probes: Probes, logits: Tensor, margins: Tensor) -> None:
        """An image's first search keeps its probes of the clean image, for the other targets."""
        is_kept = (margins < math.inf) & ~self._is_in_base.any(1, keepdim=True)
        for row in is_kept.any(1).nonzero()[:, 0].tolist():
            shared = self._batch.shared[row]
            if len(kept := shared.get("probes", [])) * c.PROBES_PER_ROUND < c.SHARED_PROBES:
                shared["probes"] = [*kept, [part[row, is_kept[row]] for part in (*probes, logits)]]

    def _recall(self, rows: Tensor) -> None:
        batch = self._batch
        earlier = {
            row: [torch.cat(parts) for parts in zip(*batch.shared[row]["probes"], strict=True)]
            for row in rows.tolist()
            if batch.shared[row].get("probes")
        }
        if not earlier:
            return
        width = max(len(positions) for positions, _, _ in earlier.values())
        positions = rows.new_full((len(batch), width), -1)
        colours = batch.images.new_zeros(len(batch), width, batch.images.shape[3])
        logits = batch.logits[:, None].repeat(1, width, 1)
        for row, parts in earlier.items():
            for table, part in zip((positions, colours, logits), parts, strict=True):
                table[row, : len(part)] = part
        margins = batch.criterion.margin(logits).where(positions >= 0, math.inf)
        self._learn((positions, colours), self._loss(logits, margins), margins, c.SHARED_EFFORT)
        self._rounds[list(earlier)] = self._grid_rounds
