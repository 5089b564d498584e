"""Bfloat16 is emulated where the hardware lacks it, which is slow but gives the same numbers."""

import numpy as np
import pytest
import torch
from architectures import networks
from hypothesis import given
from torch import nn
from toys import access_to, audit, noise, probes, score

from pixelaudit.graph.bfloat16 import in_bfloat16
from pixelaudit.graph.capture import capture
from pixelaudit.graph.network import DenseNetwork
from pixelaudit.graph.simplify import simplify
from pixelaudit.oracle import twin


@pytest.fixture
def hardware(monkeypatch):
    monkeypatch.setattr(twin, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(twin, "_HEAVY_ON_CPU", 0)


def edge_detector(offset=0.0):
    torch.manual_seed(1)
    first, second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 4, 3, padding=1)
    with torch.no_grad():
        first.weight -= first.weight.mean((2, 3), keepdim=True)
        first.bias.fill_(offset)
        second.weight *= 100
    return nn.Sequential(first, nn.ReLU(), second, nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.usefixtures("hardware")
def test_bfloat16_is_used_only_if_allowed_and_faithful():
    [image] = noise(1, 16, 16)
    assert access_to(edge_detector(), image, precision="auto")[1].precision == "bfloat16"
    assert access_to(edge_detector(), image, precision="float32")[1].precision == "float32"
    # Beside 3,000, eight bits cannot show what a pixel does.
    _, drowned = access_to(edge_detector(offset=3000), image, precision="auto")
    assert drowned.precision == "float32"
    assert "blur the ranking" in drowned.reasons[0]


def test_bfloat16_needs_the_hardware(hardware, monkeypatch):
    monkeypatch.setattr(twin, "has_bfloat16", lambda device: False)
    assert (
        access_to(edge_detector(), noise(1, 16, 16)[0], precision="auto")[1].precision == "float32"
    )


@pytest.mark.usefixtures("hardware")
def test_near_misses_are_scored_again_in_float32():
    [image] = noise(1, 16, 16)
    model, access = access_to(edge_detector(), image, precision="auto")
    clean, edits = model.logits(image[None]), probes(image, 30, {5: (0, 255, 0)})
    with torch.inference_mode():
        access.scorer.load(torch.tensor([0]), torch.tensor(image[None]), torch.tensor(clean))

    def error(label):
        return np.abs(np.subtract(*score(model, access, edits, label))).max()

    assert error(int(clean.argmin())) < 1e-4 < error(int(clean.argmax())) < 0.05


@pytest.mark.usefixtures("hardware")
def test_bfloat16_fools_the_same_images():
    net, images = edge_detector(), noise(12, 8, 8)
    with torch.no_grad():
        net[2].bias -= net(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).mean(0)
    rough, exact = (audit(net, images, attacks="corners", precision=p) for p in ("auto", "float32"))
    assert rough.info.precision == "bfloat16"
    assert [o.status for o in rough.outcomes] == [o.status for o in exact.outcomes]
    assert {o.status for o in exact.outcomes} == {"fooled", "not_found"}


@given(networks())
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_any_graph_can_be_lowered(network):
    net, (height, width, channels) = network
    images = torch.rand(3, channels, height, width)
    with torch.no_grad():
        graph = in_bfloat16(simplify(capture(lambda x: net(x.clone()), images[0])))
        torch.testing.assert_close(
            DenseNetwork(graph, images)(images.clone()), net(images), atol=0.1, rtol=0.05
        )
