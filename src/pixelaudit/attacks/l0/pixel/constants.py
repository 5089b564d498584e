"""The constants of the adaptive pixel search. The manual gives the formulas that they enter."""

from typing import NamedTuple

USUAL_QUERIES = 1000
# For pixels that won elsewhere, for each pixel of the budget; and for a share of all corners.
KNOWN_QUERIES, SWEPT_QUERIES = 32, 512
SMALL_IMAGE = 64 * 64
PROBES_PER_ROUND = 16
# Gains below this share of the largest logit are the rounding of float32, with a wide allowance.
NOISE = 4e-6


class Regime(NamedTuple):
    """Several pixels need only be good, and large changes of any colour mostly are.

    A lone pixel must be the very best, so less is taken for granted.
    """

    grid_probes: int  # that the search opens with
    size_power: float  # the size of a change is its colour distance to this power
    other_corner: float  # how much a probe says about another colour at its position


ONE_PIXEL, SEVERAL_PIXELS = Regime(48, 1.5, 0.15), Regime(16, 2.3, 0.3)
POSITIONS_PER_GRID_PROBE = 400  # a large image needs a wider first look

# The UCB score. A probe's response spreads as a bell: in pixels, and as a share of the side.
MEAN_SIGMA, SPREAD_SIGMA, REACH, REGION_SIGMA = 1.2, 0.7, 3, 0.2
OWN_POSITION = 1.6  # how much more it says about its own position than the bell would have it
# How many probes each wider estimate is worth beside the narrower one.
MEAN_PRIOR, SPREAD_PRIOR, REGION_MEAN_PRIOR, REGION_SPREAD_PRIOR = 0.06, 0.75, 1.0, 0.05
OPTIMISM, OPTIMISM_POWER = 1.5, 0.13  # spreads added to the mean; larger images hide more
CERTAINTY = 2.8  # how fast the optimism fades as probes come near
SMALLEST_SIZE = 0.2  # a response is a gain over the size of its change, or over this
HARMFUL_WEIGHT = 0.5  # in the spread. A colour that helps hints at another that hurts
CROWDING = 0.65  # what a better neighbour leaves of a position's score
DEAD = 1e-3  # what is left of a position at which a probe changed nothing at all
JITTER = 0.01  # breaks ties by the image's own stream, and not by rounding error

# Colours between the corners are for near misses: their share of a round, near and very near.
SHADES_AFTER, SHADE_SHARES, VERY_NEAR = 96, (0.15, 0.35), 0.25
SHADE_PARENTS, PARENT_DECAY = 12, 0.7  # each next-best position is this much less likely
SHADE_STEPS = (8, 30, 90)  # deviations, in grey levels
DOUBLE_STEPS = 0.3  # some colours are no better until two channels have moved

# After so many probes for a lone pixel, one round in so many goes to a single colour.
TURN_AFTER, TURN_EVERY = 192, 2
# Past so many queries, it goes on only while it is short by less than this share of the margin.
NEAR_MISSES, NEAR_MISS_QUERIES = ((USUAL_QUERIES, 0.06), (2000, 0.015)), 6000
# The greedy swap search, for several pixels.
TURNOVER = 0.14  # the share of the pixels that may be swapped at once
MANY_PIXELS = 20  # with fewer than this, each base is worth a second round
STALE = 0.9  # what a gain is still worth once the base has changed
LEAVING_SIGMA = 0.5  # chance in the order of leaving keeps it from swapping the same two for ever
GROWTH = 0.12  # of the number of pixels in each round, in a search for the fewest

# Gradients show which regions matter, and lean towards the right colours.
STEEP_SHARE, STEEPNESS_POWER, STEEPNESS_FLOOR, LEAN = 0.5, 0.4, 0.05, 0.6
ROUNDS_PER_GRADIENT = 8
# On a large image they find more in these queries than scores alone do in the usual number.
GUIDED_QUERIES = 600
SECOND_TRY = 0.2  # by scores alone, for several pixels that left this share of the margin
# Early stopping. After n queries for one pixel of a 32x32 image, the best gain still to be found
# is nearly always under 1 + HOPE / n times the best so far.
HOPE, LEAST_EFFORT, EFFORT_POWER = 170, 70, 0.75
ALL_CORNERS = 1.25  # if the corners fit the budget, it first spends this many times their number
SHARED_PROBES, SHARED_EFFORT = 256, 0.3  # kept for an image's other targets, and what each counts
