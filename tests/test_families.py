"""The architectures that people really use, with random weights."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from toys import access_to, noise, probes, score

SIDE = 96
TORCHVISION = {
    "resnet18": {},
    "vgg11": {"init_weights": False},
    "alexnet": {},
    "inception_v3": {"init_weights": False, "transform_input": True, "aux_logits": False},
    "densenet121": {},
    "mobilenet_v2": {},
    "mobilenet_v3_small": {},
    "efficientnet_b0": {},
    "convnext_tiny": {},
    "vit_b_32": {"image_size": SIDE},
}
TIMM = {
    "resnet26d": {},
    "inception_v3": {},
    "densenet121": {},
    "mobilenetv3_small_050": {},
    "tf_efficientnet_b0": {},
    "convnext_atto": {},
    "vit_tiny_patch16_224": {"img_size": SIDE},
}


def enliven(net, images):
    """Fresh weights can hide a pixel's effect: heads start at zero, and signals fade or blow up."""
    with torch.no_grad():
        for parameter in net.parameters():
            if parameter.abs().max() < 1e-5:
                parameter.normal_(std=0.1)
        for module in net.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        net.train()(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    return net.eval()


@pytest.mark.parametrize(
    ("create", "name", "options"),
    [
        pytest.param(torchvision.models.get_model, *item, id=f"torchvision-{item[0]}")
        for item in TORCHVISION.items()
    ]
    + [pytest.param(timm.create_model, *item, id=f"timm-{item[0]}") for item in TIMM.items()],
)
def test_cone_agrees_with_dense(create, name, options):
    torch.manual_seed(0)
    side = 160 if "inception" in name else SIDE  # or its last maps are single cells
    images = noise(8, side, side)
    net = enliven(create(name, num_classes=10, **options), images)
    model, access = access_to(net, images[0], evaluator="cone")
    found, expected = score(model, access, probes(images[0], 8))
    error = np.abs(found - expected).max()
    assert error < 2e-4 * max(1, np.abs(expected).max())
    assert error < 0.05 * np.ptp(expected, axis=0).max(), "the check must see a pixel's effect"
