import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Linear, access_to, audit, flat, needs_white_pixels, noise, small_cnn

import pixelaudit as pa
from pixelaudit.oracle.criterion import Criterion


def fooled(result):
    return {outcome.index for outcome in result.outcomes if outcome.status == "fooled"}


@pytest.mark.parametrize("seed", [0, 1])
def test_it_fools_what_corners_does_with_far_fewer_queries(seed):
    net, images = small_cnn(seed=seed), noise(30, 16, 16)
    ours, exhaustive = (audit(net, images, attacks=attack) for attack in ("pixel", "corners"))
    assert 0 < len(fooled(exhaustive)) < 30
    assert fooled(ours) >= fooled(exhaustive)
    assert ours.to_frame().queries.sum() < exhaustive.to_frame().queries.sum() / 3


def test_it_finds_a_colour_between_the_corners():
    def likes_orange(images):
        distance = np.linalg.norm(images[:, 2:5, 2:5] - np.array([255.0, 140, 0]), axis=3)
        return np.stack([distance.min(axis=(1, 2)) - 12, np.zeros(len(images))], axis=1)

    corners, ours = audit(likes_orange, flat(30, 16, 16), [0], ["corners", "pixel"]).outcomes
    assert (corners.status, ours.status) == ("not_found", "fooled")


def test_a_lone_pixel_that_matters_is_not_given_up_on():
    for row, column in [(0, 0), (13, 5), (27, 27)]:
        weights = np.zeros((2, 28, 28, 1))
        weights[1, row, column] = 1
        [outcome] = audit(Linear(weights, [200, 0]), flat(0, 28, 28, 1), [0]).outcomes
        assert outcome.changes[0][:2] == (row, column)


def test_it_gives_up_on_a_hopeless_image_unless_told_not_to():
    net, image = needs_white_pixels(30, 32, 32), flat(0, 32, 32)
    quick, stubborn = audit(net, image, [0], ["pixel", "pixel:give_up=false"]).outcomes
    assert (quick.reason, stubborn.reason) == ("gave up", "budget")
    assert quick.queries < 200
    assert stubborn.queries == pytest.approx(1000, abs=8)  # it asks in rounds of 16


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 6), st.sampled_from(["pixel", "pixel-grad"]))
def test_min_reaches_a_linear_model_s_optimum(seed, fewest, name):
    weights = np.zeros((2, 5, 5, 3))
    weights[1] = np.random.default_rng(seed).normal(size=(5, 5, 3)) / 255
    [image] = noise(1, 5, 5, seed=seed)
    best_gains = np.sort(
        np.maximum(weights[1] * (255 - image), -weights[1] * image).sum(axis=2), axis=None
    )[::-1]
    lead = best_gains[:fewest].sum() - best_gains[fewest - 1] / 2
    net = Linear(weights, [(weights[1] * image).sum() + lead, 0])
    [outcome] = audit(net, image[None], [0], f"{name}:pixels=min").outcomes
    assert len(outcome.changes) == fewest


@pytest.mark.parametrize("attack", ["pixel:pixels=min", "pixel-grad:pixels=min,queries=300"])
def test_min_leaves_no_pixel_that_can_be_dropped(attack):
    model, images = pa.load_model(small_cnn()), noise(8, 24, 24)
    result = audit(model, images, attacks=attack)
    assert max(len(outcome.changes) for outcome in result.outcomes) > 2
    for outcome in result.outcomes:
        assert outcome.status == "fooled"
        for row, column, before, _ in outcome.changes:
            restored = outcome.image.copy()
            restored[row, column] = before
            assert model.logits(restored[None]).argmax() == outcome.label
    counts = [len(outcome.changes) for outcome in result.outcomes]
    curve = {pixels: rate.count for pixels, rate in result.summary().accuracy_by_pixels.items()}
    assert curve == {pixels: sum(n > pixels for n in counts) for pixels in sorted({1, *counts})}


def reachable():
    """From black: class 1 by one pixel, class 2 by another, class 3 by two, class 4 never."""
    weights = np.zeros((5, 6, 6, 3))
    weights[1, 0, 0] = weights[2, 5, 2] = weights[3, 3, 3:5] = 1
    return Linear(weights, [0, -400, -400, -1000, -1])


@pytest.mark.parametrize("name", ["pixel", "pixel-grad", "corners", "random", "de", "sparse-rs"])
def test_target_all_says_which_classes_can_be_reached(name, tmp_path):
    model = pa.load_model(reachable())
    [outcome] = audit(model, flat(0), [0], f"{name}:target=all,queries=1200", out=tmp_path).outcomes
    assert outcome.reached == (1, 2)
    assert outcome.queries <= 4 * 1200
    for example in outcome.examples:
        assert model.logits(example.image[None]).argmax() == example.prediction
    assert len(list(tmp_path.glob("examples/*/*.png"))) == 2


def test_target_all_with_more_pixels_and_with_the_fewest():
    attacks = ["pixel:pixels=2,target=all", "pixel:pixels=min,target=all"]
    result = audit(reachable(), flat(0), [0], attacks)
    two, fewest = result.outcomes
    assert two.reached == (1, 2, 3)
    assert result.to_frame().reached.tolist() == [(1, 2, 3)] * 2
    assert result.summary().attacks[0].examples_by_class == {1: 1, 2: 1, 3: 1}
    assert {e.prediction: len(e.changes) for e in fewest.examples} == {1: 1, 2: 1, 3: 2}


def test_every_query_serves_all_targets():
    net, images = small_cnn(classes=8), noise(6, 24, 24)
    together = audit(net, images, attacks="pixel:target=all")
    apart = audit(net, images, attacks=[f"pixel:target={target}" for target in range(8)])
    reached = {(o.index, target) for o in together.outcomes for target in o.reached}
    assert reached >= {(o.index, o.target) for o in apart.outcomes if o.status == "fooled"}
    assert together.to_frame().queries.sum() < 0.8 * apart.to_frame().queries.sum()


def test_gradients_find_a_faint_trail_in_a_large_image():
    weights = np.zeros((2, 96, 96, 3))
    weights[1] = np.random.default_rng(0).normal(size=(96, 96, 3)) / 100
    weights[1, 70, 13] = 1
    net, image = Linear(weights, [400, 0]), flat(0, 96, 96)
    blind, guided = audit(net, image, [0], ["pixel:queries=100", "pixel-grad:queries=100"]).outcomes
    assert (blind.status, blind.gradients) == ("not_found", 0)
    assert (guided.changes[0][:2], guided.gradients) == ((70, 13), 1)


@pytest.mark.parametrize(
    ("last", "target"),
    list(itertools.product([torch.nn.Identity(), torch.nn.Softmax(1)], [None, 2])),
)
def test_the_gradient_is_that_of_the_margin(last, target):
    weights = np.random.default_rng(0).normal(size=(3, 4, 5, 3)) / 100
    [image] = flat(0, 4, 5)
    _, access = access_to(
        torch.nn.Sequential(Linear(weights, [2, 1, 0]), last), image, "pixel-grad"
    )
    criterion = Criterion(torch.tensor([target or 0]), is_targeted=target is not None)
    images = torch.tensor(image[None]).float()
    found = access.gradients.exact.value_and_grad(
        images, lambda logits, _: criterion.margin(logits)
    )
    expected = weights[0] - weights[target or 1]
    np.testing.assert_allclose(found.gradient[0], expected, atol=1e-6)


def test_min_is_pruned_even_when_it_takes_hundreds_of_pixels():
    [outcome] = audit(
        needs_white_pixels(300, 32, 32), flat(0, 32, 32), [0], "pixel:pixels=min"
    ).outcomes
    light = outcome.image.sum(axis=2) / 765
    assert outcome.reason == "pruned"
    assert 0 < light.sum() - 299.5 <= light[light > 0].min()
