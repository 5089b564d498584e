"""Models whose own gradient is zero or missing, though they are as weak as the plain network."""

import numpy as np
import pytest
import torch
from architectures import Apply
from torch import nn
from toys import Linear, access_to, audit, noise, small_cnn

WEIGHTS = np.random.default_rng(0).normal(size=(2, 6, 6, 3))


def in_place(x):
    levels = x.mul(255).round_().to(torch.uint8)
    levels >>= 5
    levels *= 32
    return levels.float().div_(255)


def under(mode):
    def first(x):
        with mode():
            return x * 1

    return first


STEPS = {
    "round": lambda x: torch.round(x * 7) / 7,
    "decimals": lambda x: x.round(decimals=1),
    "floor": lambda x: (x * 8).floor() / 8,
    "ceil": lambda x: (x * 8).ceil() / 8,
    "trunc": lambda x: (x * 8).trunc() / 8,
    "floor division": lambda x: (x * 255 // 32) / 8,
    "rounding mode": lambda x: torch.div(x, 0.125, rounding_mode="floor") / 8,
    "remainder": lambda x: x - x % 0.125,
    "cast": lambda x: (x * 7).long().clamp(0, 7).flatten(1).view(x.shape).type_as(x) / 7,
    "integer division": lambda x: ((x * 255).int() // 32 * 32) / 255,
    "bit mask": lambda x: ((x * 255).byte() & 0xE0).float() / 255,
    "shifts": lambda x: ((x * 255).to(torch.uint8) >> 5 << 5) / 255,
    "integer product": lambda x: (x * 255).round().int() @ torch.eye(6, dtype=torch.int32) / 255,
    "in place": in_place,
    "signed rounding": lambda x: (x - 0.5).sign() * ((x - 0.5).abs() * 1000 + 0.5).floor() / 1000,
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data * 1,
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
}
THRESHOLDS = {
    "sign": lambda x: (x - 0.5).sign(),
    "greater": lambda x: (x > 0.5).float(),
    "not less": lambda x: (~(x < 0.5)).float(),
    "where": lambda x: torch.where(x >= 0.5, 1.0, -1.0),
    "thermometer": lambda x: torch.stack([x > cut for cut in (0.25, 0.5, 0.75)]).sum(0) / 3,
}


def gradient_behind(first, evaluator):
    """That of the first logit of a linear model, and the access that gave it."""
    net, image = nn.Sequential(Apply("", first), Linear(WEIGHTS, [0, 0])), noise(1, 6, 6)
    model, access = access_to(net, image[0], "pgd", evaluator=evaluator)
    assert not access.gradients.problem
    found = access.gradients.exact.value_and_grad(torch.tensor(image).float(), lambda z, _: z[:, 0])
    np.testing.assert_allclose(found.logits, model.logits(image), rtol=1e-5)
    return found.gradient[0].numpy(), access


@pytest.mark.parametrize("evaluator", ["auto", "dense"])
@pytest.mark.parametrize("name", STEPS)
def test_the_gradient_is_that_of_the_model_without_its_step(name, evaluator):
    gradient, access = gradient_behind(STEPS[name], evaluator)
    assert np.isclose(gradient, WEIGHTS[0], rtol=0.01).mean() > 0.98
    assert "straight-through" in access.gradients.route


@pytest.mark.parametrize("evaluator", ["auto", "dense"])
@pytest.mark.parametrize("name", THRESHOLDS)
def test_a_threshold_passes_the_gradient_s_sign(name, evaluator):
    gradient, _ = gradient_behind(THRESHOLDS[name], evaluator)
    assert np.array_equal(np.sign(gradient), np.sign(WEIGHTS[0]))


@pytest.mark.parametrize("evaluator", ["auto", "dense"])
def test_a_relu_that_is_spelt_with_a_threshold_keeps_its_true_gradient(evaluator):
    gradient, _ = gradient_behind(lambda x: (x - 0.5) * (x > 0.5), evaluator)
    np.testing.assert_allclose(gradient, WEIGHTS[0] * (noise(1, 6, 6)[0] > 127), rtol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "first",
    [
        lambda x: ((x + torch.randn_like(x) / 500) * 31).round() / 31,
        lambda x: (x * 31).round() / 31 if x.max() > 0 else x,
        lambda x: (x * 31).round() / 31 + 0 * float(x.detach().max()),
        lambda x: (x * 31).round() / 31 + 0 * x.detach().numpy().max(),
    ],
)
def test_a_model_that_rounds_and_cannot_be_captured_is_fooled(first):
    result = audit(nn.Sequential(Apply("", first), small_cnn()), noise(3), attacks="pgd:stop=never")
    assert [outcome.status for outcome in result.outcomes] == ["fooled"] * 3


@pytest.mark.parametrize("steps", [16, 256, 4096])
@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1)])
def test_rounding_after_a_folded_layer_does_not_cost_the_gradient(steps, last):
    net = small_cnn().append(last)
    net.insert(2, Apply("", lambda x: (x * steps).round() / steps))
    result = audit(net, noise(3), attacks=["pgd", "pixel:pixels=5"])
    assert [outcome.status for outcome in result.outcomes] == ["fooled"] * 6


def test_a_module_s_buffers_never_come_to_hold_a_gradient():
    class Observer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("highest", torch.zeros(()))

        def forward(self, x):
            self.highest.copy_(x.detach().max())
            return (x * 31).round() / 31

    net = nn.Sequential(Observer(), small_cnn())
    [outcome] = audit(net, noise(1), attacks="pgd", evaluator="dense").outcomes
    assert outcome.status == "fooled"
    assert not net[0].highest.requires_grad
