"""Estimates the boundary's normal from labels, as HopSkipJump does. It is a stage of `cascade`."""

from typing import ClassVar

import torch
from torch import Tensor

from pixelaudit.attacks.base import Access, LpAttack, Shape
from pixelaudit.attacks.boundary import dithered, is_adversarial, random_signs
from pixelaudit.attacks.lp.estimated import estimate_slopes, probes_for
from pixelaudit.attacks.lp.rays import RaySearch
from pixelaudit.core.outcome import StopReason
from pixelaudit.core.threat import per_image
from pixelaudit.oracle.batch import Batch
from pixelaudit.oracle.oracle import Oracle

_AMPLITUDE, _START_TRIES, _RAY_QUERIES = 2, 300, 200
# After each estimate, an image goes on if its boundary lies within so many times the budget.
_NEAR = (3.5, 2.4, 1.9, 1.6, 1.4, 1.25, 1.15, 1.1, 1.05, 0)
# The staircase changes the radius by a factor of e to these powers, and averages its second half.
_STAIRS = (0.4,) * 4 + (0.15,) * 6 + (0.04,) * 30


class BoundaryNormals(LpAttack):
    """On the boundary, the answer to a probe is the sign of the gradient along it.

    Each estimate takes as many queries as the image has values, so it suits small images.
    """

    name: ClassVar[str] = "boundary-normals"
    access: ClassVar[Access] = "labels"

    def most_cells(self, side: int) -> int:
        return side  # each takes a probe

    def default_queries(self, shape: Shape) -> int:
        each = probes_for(shape) + len(_STAIRS) + 1
        return _START_TRIES + 2 * _RAY_QUERIES + len(_NEAR) * each

    def run(self, oracle: Oracle, batch: Batch) -> None:
        clean, threat = batch.clean, batch.threat_model
        rays = RaySearch(oracle, batch, self.norm == "l2", threat.radius, _START_TRIES)
        for _ in range(_RAY_QUERIES):
            rays.step()
        oracle.stop(rays.radius == 0, StopReason.NO_RESPONSE)

        def sides_of(logits: Tensor) -> Tensor:
            return batch.criterion.margin(logits).sign()[..., None]

        centre, radius = _on_boundary(oracle, batch, rays.direction, rays.radius)
        normal, amplitude = torch.zeros_like(clean), torch.full_like(radius, _AMPLITUDE)
        for near in _NEAR:
            normal += estimate_slopes(oracle, batch, centre, amplitude, sides_of)[:, 0]
            direction = -threat.steepest(normal)
            oracle.scores(threat.quantise(threat.project(direction * threat.radius, clean), clean))
            if near:
                centre, radius = _on_boundary(oracle, batch, direction, radius)
            oracle.stop(radius > near * threat.radius, StopReason.GAVE_UP)


def _on_boundary(
    oracle: Oracle, batch: Batch, direction: Tensor, radius: Tensor
) -> tuple[Tensor, Tensor]:
    """The images along the rays where half of the probes are wrong, and their radii.

    Probes move the boundary a little, so a bisection without them would miss that place.
    """
    clean, channels = batch.clean, batch.images.shape[3]
    thresholds, logs = batch.random.uniform(*clean.shape[1:]), []

    def along(radius: Tensor) -> Tensor:
        images = clean + dithered(direction * per_image(radius), thresholds)
        return images.clamp_(_AMPLITUDE, 255 - _AMPLITUDE)

    for turn, stair in enumerate(_STAIRS):
        probes = along(radius)
        probes[..., turn % channels] += _AMPLITUDE * random_signs(batch.random, *clean.shape[1:3])
        is_past = is_adversarial(oracle, probes - clean)
        radius = radius * torch.where(is_past, -stair, stair).exp()
        logs.append(radius.log())
    radius = torch.stack(logs[len(logs) // 2 :]).mean(0).exp()
    return along(radius), radius
