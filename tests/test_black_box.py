"""The attacks that read only scores, or only the model's answer."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from toys import Linear, audit, facts, flat, graded, needs_white_pixels, noise, small_cnn

from pixelaudit.attacks.l0.pixel_labels import PixelLabels
from pixelaudit.attacks.lp.rays import RayS
from pixelaudit.attacks.lp.square import Square


class OneHot(nn.Module):
    def forward(self, logits):
        return torch.zeros_like(logits).scatter(1, logits.argmax(1, keepdim=True), 1)


class Rounded(nn.Module):
    def forward(self, logits):
        return logits.round()


def answer_only(net):
    return nn.Sequential(net, OneHot())


def plane(norm, distance, shape=(4, 5, 3), seed=0, scale=1):
    """A model whose boundary lies `distance` grey levels from a flat image of 100, of class 0."""
    slopes = np.random.default_rng(seed).normal(size=shape)
    slopes *= scale / np.linalg.norm(slopes.ravel(), 1 if norm == "linf" else 2)
    return Linear(np.stack([0 * slopes, slopes]), [100 * slopes.sum() + scale * distance, 0])


def trail(result):
    return [(o.status, o.queries) for o in result.outcomes]


@pytest.mark.parametrize("kind", [Square, RayS])
@pytest.mark.parametrize(("norm", "distance"), [("linf", 3.3), ("l2", 16)])
def test_a_plane_is_crossed_from_just_beyond_its_distance_and_never_from_within(
    kind, norm, distance
):
    net = plane(norm, distance)
    net = answer_only(net) if kind is RayS else net
    attacks = [
        kind(norm=norm, eps=int(distance * 0.95) / 255, queries=50),
        kind(norm=norm, eps=round(distance * 1.4) / 255, queries=2000),
    ]
    short, enough = audit(net, flat(100, 4, 5), [0], attacks).outcomes
    assert (short.image, short.queries) == (None, 50)
    assert enough.status == "fooled"


@pytest.mark.parametrize(("norm", "distance", "eps"), [("linf", 4, 8), ("l2", 6, 32)])
def test_square_crosses_the_plateaus_of_rounded_scores(norm, distance, eps):
    net = nn.Sequential(plane(norm, distance, (8, 8, 3), scale=4 / distance), Rounded())
    [outcome] = audit(net, flat(100, 8, 8), [0], Square(norm=norm, eps=eps / 255)).outcomes
    assert outcome.status == "fooled"


def test_square_in_l2_makes_progress_with_less_than_a_grey_level_for_each_value():
    net = plane("l2", 2, (12, 12, 3))
    [outcome] = audit(net, flat(100, 12, 12), [0], Square(norm="l2", eps=8 / 255)).outcomes
    assert outcome.status == "fooled"


@pytest.mark.parametrize("pixels", [1, 2, 3])
def test_pixel_labels_fools_exactly_the_images_that_so_many_pixels_can(pixels):
    net, images, labels = graded()
    result = audit(
        answer_only(net), images[:3], labels[:3], PixelLabels(pixels=pixels, queries=500)
    )
    assert [o.status == "fooled" for o in result.outcomes] == [n <= pixels for n in (1, 2, 3)]


def test_pixel_labels_finds_three_pixels_that_only_work_together():
    weights = np.zeros((2, 10, 12, 3))
    weights[1] = 0.05 / 127  # enough for a dense perturbation to cross, but not for three pixels
    weights[1, [1, 5, 8], [2, 11, 6]] = np.array([[1, -1, 1], [-1, -1, 1], [1, 1, -1]]) / 127
    net = answer_only(Linear(weights, [128 * weights.sum() + 8.5, 0]))
    [outcome] = audit(
        net, flat(128, 10, 12), [0], PixelLabels(pixels=3), allow_chance=True
    ).outcomes
    assert [(change.row, change.column) for change in outcome.changes] == [(1, 2), (5, 11), (8, 6)]


def test_pixel_labels_leaves_a_hopeless_image_early_unless_told_not_to():
    net = answer_only(needs_white_pixels(40, 14, 14))
    attacks = [PixelLabels(pixels=2, queries=2000, give_up=choice) for choice in (True, False)]
    early, patient = audit(net, flat(0, 14, 14), [0], attacks).outcomes
    assert (early.reason, patient.reason) == ("gave up", "budget")
    assert early.queries < patient.queries


@pytest.mark.parametrize(
    "attack",
    [
        RayS(eps=6 / 255, queries=80),
        RayS(norm="l2", eps=0.3, queries=80, target="random"),
        PixelLabels(pixels=2, queries=300),
    ],
    ids=str,
)
def test_a_decision_based_attack_reads_nothing_but_the_answer(attack):
    net, images = small_cnn(), noise(4)
    assert trail(audit(net, images, attacks=attack)) == trail(
        audit(answer_only(net), images, attacks=attack)
    )


@pytest.mark.parametrize(
    "attack",
    [
        Square(eps=3 / 255, queries=40),
        Square(norm="l2", eps=0.2, queries=40),
        RayS(eps=8 / 255, queries=60),
        RayS(norm="l2", eps=0.5, queries=60),
        PixelLabels(pixels=2, queries=300),
    ],
    ids=str,
)
def test_an_image_s_result_does_not_depend_on_its_batch(attack):
    net, images = small_cnn().double(), noise(4)
    together = audit(net, images, attacks=attack).outcomes
    alone = [audit(net, image[None], attacks=attack).outcomes[0] for image in images]
    assert facts(together) == facts(alone)
    assert [o.margin for o in together] == pytest.approx([o.margin for o in alone], abs=1e-5)


@settings(max_examples=10)
@given(
    attack=st.sampled_from(
        [
            kind(norm=norm, eps=eps, queries=60)
            for kind in (Square, RayS)
            for norm, eps in (("linf", 0.2), ("l2", 0.6))
        ]
        + [PixelLabels(queries=500)]
    ),
    shape=st.tuples(st.integers(1, 7), st.integers(1, 7), st.sampled_from([1, 3])),
    target=st.sampled_from([None, 1]),
    seed=st.integers(0, 99),
)
def test_on_any_shape_a_near_boundary_is_crossed_within_the_threat_model(
    attack, shape, target, seed
):
    net, attack = plane("l2", 2, shape, seed), attack.model_copy(update={"target": target})
    [outcome] = audit(net, flat(100, *shape), [0], attack, seed=seed).outcomes
    assert outcome.status == "fooled"
    assert outcome.queries <= attack.queries
    assert attack.threat_model.admits(outcome.size)
    assert net(torch.tensor(outcome.image).permute(2, 0, 1)[None] / 255).argmax() == 1
