import numpy as np
import pytest
import torch
from architectures import networks
from hypothesis import given
from toys import access_to, audit, noise, probes, score, small_cnn

import pixelaudit as pa

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@given(networks())
def test_cone_agrees_with_dense(network):
    net, shape = network
    [image] = noise(1, *shape)
    model, access = access_to(pa.load_model(net.cuda(), output="logits"), image, evaluator="cone")
    for base in ({}, {1: (255,) * shape[2]}):
        np.testing.assert_allclose(*score(model, access, probes(image, 12, base)), atol=1e-4)


def test_examples_from_the_gpu_hold_on_the_cpu_and_nothing_is_left_changed():
    net, images = small_cnn(), noise(12, 16, 16)
    precision = torch.backends.cudnn.conv.fp32_precision
    attacks = ["corners", "pixel-grad:pixels=min,queries=200", "de:pixels=2,generations=3"]
    on_gpu = audit(pa.load_model(net, device="cuda"), images, attacks=attacks)
    assert (on_gpu.info.evaluator, on_gpu.info.model_settings["device"]) == ("cone", "cuda:0")
    assert not net[0].weight.is_cuda
    assert torch.backends.cudnn.conv.fp32_precision == precision
    on_cpu = pa.load_model(net)
    assert [o.status for o in on_gpu.outcomes[:12]] == [
        o.status for o in audit(on_cpu, images, attacks="corners").outcomes
    ]
    for outcome in on_gpu.outcomes:
        if outcome.image is not None:
            assert (
                on_cpu.logits(outcome.image[None]).argmax() == outcome.prediction != outcome.label
            )


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_lp_examples_from_the_gpu_hold_on_the_cpu(precision):
    net, images = small_cnn(), noise(12, 16, 16)
    attacks = ["fgsm", "pgd:norm=l2,momentum=1,diversity=0.5", "apgd", "square:queries=30"]
    attacks += ["min-l2", "cw-l2:steps=20", "cw-linf:steps=5"]
    result = audit(pa.load_model(net, device="cuda"), images, attacks=attacks, precision=precision)
    assert min(attack.success.count for attack in result.summary().attacks) > 6
    for pair in pa.transfer(result, net, progress=False).pairs:
        assert pair.transfer.count == pair.transfer.total
