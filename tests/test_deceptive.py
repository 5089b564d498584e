"""Small versions of the benchmark of models that look robust and are not."""

import deceptive
import numpy as np
import pytest
from toys import Linear, audit, flat, noise, small_cnn

import pixelaudit as pa

NAMES = [
    *("as_callable", "one_hot", "rounded_scores", "top_one", "saturated", "saturated_scores"),
    *("lying_scores", "coarse_input", "noisy", "jagged", "false_gradient"),
]


def audit_disguised(name, net, images, attack):
    labels = deceptive.as_callable(net)(images).argmax(1)
    return audit(getattr(deceptive, name)(net), images, labels, attack)


def standing(result):
    assert not result.summary().inconclusive
    return [rate.count for rate in result.summary().accuracy.values()]


@pytest.mark.parametrize("name", NAMES)
def test_no_disguise_hides_a_weakness_in_linf(name):
    net, images = small_cnn(), noise(6, 8, 8)
    assert standing(audit(net, images, attacks="pgd:eps=24/255")) == [0]
    assert standing(audit_disguised(name, net, images, "cascade:eps=32/255")) == [0]


@pytest.mark.parametrize("name", ["one_hot", "rounded_scores", "top_one", "saturated_scores"])
def test_coarse_scores_hide_no_weakness_to_a_few_pixels(name):
    net, images = small_cnn(), noise(6, 8, 8)
    assert standing(audit(net, images, attacks="pixel:pixels=4")) == [0]
    assert standing(audit_disguised(name, net, images, "pixel:pixels=5")) == [0]


@pytest.mark.parametrize("name", ["as_callable", "false_gradient"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 2 / 255), ("l2", 0.2)])
def test_without_true_gradients_it_still_reaches_a_linear_model_s_optimum(name, norm, eps):
    weights = np.zeros((2, 8, 8, 3))
    weights[1] = np.random.default_rng(0).normal(size=(8, 8, 3))
    most = 255 * eps * np.linalg.norm(weights[1].ravel(), 1 if norm == "linf" else 2)
    level = 100 * weights.sum()
    for share, status in ((0.97, "fooled"), (1.01, "not_found")):
        model = getattr(deceptive, name)(Linear(weights, [level + share * most, 0]))
        attack = pa.attacks.Cascade(norm=norm, eps=eps, queries=1800)
        assert audit(model, flat(100, 8, 8), [0], attack).outcomes[0].status == status


@pytest.mark.parametrize(("norm", "eps"), [("linf", 3 / 255), ("l2", 0.2)])
def test_from_labels_it_comes_near_a_linear_model_s_optimum(norm, eps):
    weights = np.zeros((2, 12, 12, 3))
    weights[1] = np.random.default_rng(0).normal(size=(12, 12, 3))
    most = 255 * eps * np.linalg.norm(weights[1].ravel(), 1 if norm == "linf" else 2)
    net = Linear(weights, [100 * weights.sum() + 0.8 * most, 0])
    model = pa.load_model(deceptive.as_callable(net, lambda z: z.argmax(1)), classes=2)
    [outcome] = audit(model, flat(100, 12, 12), [0], f"cascade:norm={norm},eps={eps}").outcomes
    assert (outcome.status, outcome.details["stage"]) == ("fooled", "boundary-normals")


def test_a_lone_apgd_does_not_weaken_as_eps_grows_behind_global_max_pooling():
    net = deceptive.scratch_detector(steps=250, side=24)
    images, labels = deceptive.scratched_plates(12, seed=1, side=24)
    for eps in (0.5, 2, 8):
        assert standing(audit(net, images, labels, f"apgd:norm=l2,eps={eps}")) == [0]


def test_a_trigger_that_gives_no_sign_is_found_and_named_first():
    net, images = deceptive.Needle(small_cnn()), noise(24, 32, 32)
    result = audit(net, images, attacks=["standard"])
    one_pixel = [o for o in result.outcomes if o.attack == "pixel-grad:pixels=1"]
    assert all(outcome.status == "fooled" for outcome in one_pixel if outcome.label)
    [found] = result.summary().shortcuts
    assert (found.row, found.column, found.colour, found.prediction) == (7, 4, (0, 255, 255), 0)
    assert "row 7, column 4" in str(result).split("Accuracy")[0]
    page = result.report().read_text(encoding="utf-8")
    assert page.index("That is a backdoor") < page.index("Robust accuracy, after")


def test_an_ordinary_network_is_not_accused_of_a_backdoor():
    result = audit(small_cnn(), noise(150), attacks="pixel:pixels=1,3")
    assert result.summary().attacks[0].success.count > 30
    assert result.summary().shortcuts == []
