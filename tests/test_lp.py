"""The faint attacks against answers that can be worked out by hand."""

import numpy as np
import pytest
import torch
from architectures import networks
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from toys import Linear, audit, flat, noise, small_cnn

import pixelaudit as pa
from pixelaudit.core.threat import L2, Norms, threat_model_for_eps
from pixelaudit.graph.backward import differentiable
from pixelaudit.graph.capture import capture
from pixelaudit.graph.simplify import simplify


def floats(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def linear(seed, classes, levels, tied=False):
    """A linear model, a mid-grey image, and each wrong class's distance in L2 and in L-inf."""
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(classes, 8, 8, 3)) * rng.uniform(0.005, 0.02, (classes, 1, 1, 1))
    weights = np.sign(weights) / 100 if tied else weights
    weights[0] = 0
    image = rng.integers(100, 156, (1, 8, 8, 3), dtype=np.uint8)
    rows = weights.reshape(classes, -1)
    behind = np.abs(rows).sum(1) * levels * rng.uniform(1, 2, classes)
    gaps = [behind[1:] / np.linalg.norm(rows[1:], order, axis=1) for order in (2, 1)]
    return Linear(weights, -behind - rows @ image.ravel()), image, *gaps


@pytest.mark.parametrize("attack", ["min-l2", "cw-l2", "cw-linf"])
@pytest.mark.parametrize(
    ("classes", "levels", "target"), [(2, 12, None), (2, 2, None), (5, 14, None), (5, 11, 3)]
)
def test_the_smallest_change_is_near_the_closed_form(attack, classes, levels, target):
    net, image, l2, linf = linear(classes + levels, classes, levels)
    attack += f":target={target}" if target else ""
    [outcome] = audit(net, image, [0], attack).outcomes
    pick = (lambda gaps: gaps[target - 1]) if target else min
    if "linf" in attack:
        assert pick(linf) <= outcome.size.linf * 255 <= max(1.1 * pick(linf), np.ceil(pick(linf)))
    else:
        assert pick(l2) <= outcome.size.l2 * 255 <= 1.1 * pick(l2)


@pytest.mark.parametrize("attack", ["min-l2", "cw-l2"])
def test_a_change_under_half_a_level_everywhere_survives_rounding(attack):
    """With equal weights, the best 8-bit example moves the fewest values by one level."""
    net, image, l2, _ = linear(0, 2, 0.15, tied=True)
    values = np.ceil(l2[0] * np.sqrt(image.size))
    [outcome] = audit(net, image, [0], attack).outcomes
    assert values <= round((outcome.size.l2 * 255) ** 2) <= values + 1


@pytest.mark.parametrize("attack", ["min-l2", "cw-l2", "cw-linf"])
def test_the_smallest_change_respects_the_range(attack):
    """On black, half of the weights ask for darker pixels, which do not exist."""
    weights = np.zeros((2, 4, 4, 3))
    weights[1, :2], weights[1, 2:] = 0.01, -0.01
    [outcome] = audit(Linear(weights, [24 * 0.01 * 19.5, 0]), flat(0, 4, 4), [0], attack).outcomes
    assert outcome.size.linf == 20 / 255 or "l2" in attack
    assert outcome.size.l2 * 255 == pytest.approx(19.5 * 24**0.5, rel=0.05)


@pytest.mark.parametrize("attack", ["min-l2", "cw-l2", "cw-linf"])
def test_confidence_is_reached_or_said_not_to_be(attack):
    net, image, _, _ = linear(1, 2, 5)
    wanted = [f"{attack}:confidence={lead},steps=20" for lead in (4, 1000)]
    result = audit(net, image, [0], wanted)
    reached, short = result.outcomes
    assert (reached.reason, reached.margin < -4) == ("fooled", True)
    assert np.diff(net(floats(reached.image[None])).detach())[0, 0] > 4
    assert (short.status, short.reason) == ("fooled", "less confident")
    assert "less than the confidence asked for" in " ".join(result.summary().notes)


def test_the_paper_s_settings_run_every_step_if_asked():
    net, image, _, _ = linear(1, 2, 5)
    assert pa.attacks.parse("cw-l2:steps=1000").query_cap(image.shape[1:]) == 9 * 1000 + 40
    [outcome] = audit(net, image, [0], "cw-l2:searches=3,steps=30,stop=never").outcomes
    assert outcome.gradients == 3 * 30 + 40


@pytest.mark.parametrize("target", [None, 1])
def test_fgsm_equals_its_formula(target):
    net, images = small_cnn(), noise(12)
    x = floats(images).requires_grad_()
    aims = net(x).argmax(1) if target is None else torch.full((12,), target)
    [gradient] = torch.autograd.grad(functional.cross_entropy(net(x), aims), x)
    step = gradient.sign().permute(0, 2, 3, 1).numpy() * (8 if target is None else -8)
    expected = (images + step).clip(0, 255).astype(np.uint8)
    attack = pa.attacks.FGSM(eps=8 / 255, target=target)
    outcomes = audit(net, images, attacks=attack).outcomes
    assert sum(outcome.status == "fooled" for outcome in outcomes) >= 5
    for outcome, image, now in zip(
        outcomes, expected, net(floats(expected)).argmax(1), strict=True
    ):
        if outcome.status != "skipped":
            wins = now != outcome.label if target is None else now == target
            assert np.array_equal(outcome.image, image if wins else None)


@pytest.mark.parametrize("name", ["fgsm", "pgd", "apgd", "square"])
def test_a_budget_just_past_the_boundary_fools_and_one_short_of_it_cannot(name):
    net, image, l2, linf = linear(3, 2, 6)
    attacks = [f"{name}:eps={np.floor(linf[0]) + more}/255" for more in (0, 1)]
    if name == "square":
        attacks[1] = f"square:eps={np.ceil(1.5 * linf[0])}/255"
    else:
        attacks += [f"{name}:norm=l2,eps={l2[0] * share / 255}" for share in (0.99, 1.02)]
    statuses = [outcome.status for outcome in audit(net, image, [0], attacks).outcomes]
    assert statuses == ["not_found", "fooled"] * (len(attacks) // 2)


def test_apgd_also_aims_past_the_runner_up():
    weights = np.zeros((3, 2, 2, 3))
    weights[1, 0, 0, 0], weights[2, 1, 1] = 0.01, 10
    net = Linear(weights, [0, -1 - 1.28, -200 - 30 * 128])
    attacks = [f"apgd:eps=8/255,rivals={rivals}" for rivals in (0, 2)]
    plain, thorough = audit(net, flat(128, 2, 2), [0], attacks).outcomes
    assert (plain.status, thorough.prediction) == ("not_found", 2)


def test_a_fooled_image_leaves_the_batch_unless_told_not_to():
    attacks = ["pgd:steps=12", "pgd:steps=12,stop=never"]
    frame = audit(small_cnn(), noise(8), attacks=attacks).to_frame()
    early, full = (part for _, part in frame.groupby("attack", sort=False))
    assert early.gradients.max() < 12
    assert full.gradients.tolist() == [12] * 8
    assert (full.margin.to_numpy() < early.margin.to_numpy()).all()


def test_momentum_follows_its_formula():
    net, images = small_cnn(), noise(3)
    clean = torch.from_numpy(images).permute(0, 3, 1, 2).float()
    x, heading, labels = clean.clone(), 0, net(clean / 255).argmax(1)
    for _ in range(4):
        x.requires_grad_()
        [gradient] = torch.autograd.grad(functional.cross_entropy(net(x / 255), labels), x)
        heading = 0.9 * heading + gradient / gradient.abs().sum((1, 2, 3), keepdim=True)
        x = (x.detach() + 3 * heading.sign()).clamp(clean - 8, clean + 8).clamp(0, 255)
    attack = "pgd:steps=4,step_size=3/255,momentum=0.9,random_start=false,stop=never"
    found = [outcome.image for outcome in audit(net, images, attacks=attack).outcomes]
    assert np.array_equal(found, x.permute(0, 2, 3, 1))


def test_diversity_spreads_the_change_past_the_pixel_that_the_model_reads():
    weights = np.zeros((2, 20, 20, 3))
    weights[1, 5, 5] = 1
    attacks = [f"pgd:random_start=false,stop=never,diversity={chance}" for chance in (0, 0.7)]
    plain, varied = audit(Linear(weights, [304, 0]), flat(100, 20, 20), [0], attacks).outcomes
    assert plain.size.pixels == 1
    assert 1 < varied.size.pixels <= 16


def test_larger_budgets_reuse_what_smaller_ones_found():
    net, images = small_cnn(), noise(16)
    result = audit(net, images, attacks="pgd:eps=4/255,1/255,2/255")
    by_eps = {eps: result.outcomes[16 * i : 16 * i + 16] for i, eps in enumerate((4, 1, 2))}
    for smaller, larger in zip(by_eps[1] + by_eps[2], by_eps[2] + by_eps[4], strict=True):
        assert (larger.reason == "smaller budget") == (smaller.status == "fooled")
        if smaller.status == "fooled":
            assert (larger.examples, larger.gradients) == (smaller.examples, 0)
    left = {e / 255: sum(o.status != "fooled" for o in by_eps[e]) for e in (1, 2, 4)}
    assert 16 > left[1 / 255] > left[4 / 255]
    assert {eps: rate.count for eps, rate in result.summary().curve("linf").items()} == left
    thorough = audit(net, images, attacks="pgd:eps=1/255,4/255,stop=never").outcomes
    assert {outcome.gradients for outcome in thorough} == {20}


@pytest.mark.parametrize("name", ["pgd", "apgd", "square", "min-l2", "cw-l2", "cw-linf"])
@pytest.mark.parametrize("queries", [1, 7])
def test_queries_caps_the_passes(name, queries):
    net, image, _, _ = linear(3, 3, 40)
    [outcome] = audit(net, image, [0], f"{name}:queries={queries}").outcomes
    assert outcome.queries + outcome.gradients == queries


@given(
    st.integers(0, 10**6),
    st.sampled_from(["fgsm", "pgd:steps=3", "apgd:steps=3,rivals=1"]),
    st.sampled_from(["linf", "l2"]),
    st.floats(1 / 255, 0.99),
)
def test_examples_are_8_bit_and_within_budget(seed, attack, norm, eps):
    net, _, _, _ = linear(seed, 3, 1)
    images = np.random.default_rng(seed).choice([0, 1, 128, 254, 255], (3, 8, 8, 3))
    attack += f"{',' if ':' in attack else ':'}norm={norm},eps={eps},stop=never"
    for outcome in audit(net, images.astype(np.uint8), attacks=attack, evaluator="dense").outcomes:
        if outcome.status == "fooled":
            change = (outcome.image - images[outcome.index]).ravel() / 255
            assert np.linalg.norm(change, 2 if norm == "l2" else np.inf) <= eps + 1e-7
            assert net(floats(outcome.image[None])).argmax() != outcome.label


@given(st.integers(0, 10**6), st.floats(0.02, 30), st.booleans())
def test_rounding_in_l2_keeps_the_length_and_the_direction(seed, typical, tied):
    rng = np.random.default_rng(seed)
    clean = torch.tensor(rng.integers(256, size=(2, 16, 16, 3))).float()
    wish = torch.tensor(rng.normal(size=clean.shape)).float()
    wish = ((wish.sign() if tied else wish) * typical).clamp(-clean, 255 - clean)
    whole = L2(None).quantise(wish, clean)
    assert whole.equal(whole.round().clamp(-clean, 255 - clean))
    assert (whole * wish >= 0).all()
    found, wanted = (change.double().square().sum((1, 2, 3)) for change in (whole, wish))
    assert (found <= wanted * (1 + 1e-5)).all()
    assert (found >= 0.98 * wanted - 1).all()


@given(networks())
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_fast_gradient_is_autograd_s(network):
    net, (height, width, channels) = network
    images = torch.rand(3, channels, height, width, requires_grad=True)
    with torch.no_grad():
        graph = simplify(capture(lambda x: net(x.clone()), images[0].detach()))
    fast = differentiable(graph, batch=3)
    found, expected = (
        torch.autograd.grad(forward(images.clone()).sin().sum(), images) for forward in (fast, net)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_a_tiled_layer_has_the_right_gradient():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(96, 128, 5, padding=1), torch.nn.Tanh())
    images = torch.rand(2, 96, 8, 9, requires_grad=True)
    with torch.no_grad():
        fast = differentiable(simplify(capture(net, images[0].detach())), batch=64)
    found, expected = (torch.autograd.grad(f(images).sum(), images) for f in (fast, net))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_sizes_and_budgets():
    clean, changed = flat(10, 2, 2)[0], flat(10, 2, 2)[0]
    changed[0, 1], changed[1, 1, 2] = (13, 6, 10), 22
    assert Norms.between(clean, changed) == (2, 12 / 255, 13 / 255)
    assert threat_model_for_eps("linf", float(np.float32(12 / 255))).admits(
        Norms.between(clean, changed)
    )
    assert not threat_model_for_eps("l2", 0.05).admits(Norms.between(clean, changed))


@pytest.mark.parametrize(
    "text",
    [
        "fgsm:eps=8/255",
        "pgd:norm=l2,eps=3,target=cat,stop=never,steps=7,step_size=2/255,momentum=1.0",
        "apgd:eps=0.03,rivals=0",
        "cw-l2:confidence=100.0,steps=1000",
        "cw-linf",
    ],
)
def test_the_text_form_reads_back(text):
    assert str(pa.attacks.parse(text)) == text


@pytest.mark.parametrize("eps", [3, 10, 40])
def test_a_long_change_to_a_large_image_stays_within_its_budget(eps):
    weights = np.random.default_rng(0).laplace(size=(2, 160, 160, 3)) / 1000
    images = 64 + noise(6, 160, 160) // 2
    net = Linear(weights / 100, -(weights * 1.28).sum((1, 2, 3)))
    for outcome in audit(net, images, attacks=f"fgsm:norm=l2,eps={eps}").outcomes:
        assert 0.97 * eps < outcome.size.l2 <= eps


def test_apgd_that_runs_on_keeps_its_strongest_example():
    attacks = [f"apgd:eps=2/255,stop=never,steps=9,rivals={rivals}" for rivals in (0, 2)]
    margins = audit(small_cnn(), noise(8), attacks=attacks).to_frame().margin.to_numpy()
    assert (margins[8:] <= margins[:8] + 1e-4).all()
