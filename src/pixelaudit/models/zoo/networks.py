"""The one-pixel paper's three networks, as their original papers lay them out, with batch norm."""

from collections.abc import Callable

from torch import nn


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def _pooled_head(inputs: int, classes: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def allconv(classes: int) -> nn.Sequential:
    """All-CNN-C of Springenberg et al."""
    return nn.Sequential(
        *_unit(3, 96, 3), *_unit(96, 96, 3), *_unit(96, 96, 3, stride=2),
        *_unit(96, 192, 3), *_unit(192, 192, 3), *_unit(192, 192, 3, stride=2),
        *_unit(192, 192, 3), *_unit(192, 192, 1), *_pooled_head(192, classes),
    )  # fmt: skip


def nin(classes: int) -> nn.Sequential:
    """Network in Network of Lin, Chen and Yan."""
    layers: list[nn.Module] = []
    for inputs, kernel, widths, pool in (
        (3, 5, (192, 160, 96), nn.MaxPool2d),
        (96, 5, (192, 192, 192), nn.AvgPool2d),
    ):
        layers += _unit(inputs, widths[0], kernel) + _unit(*widths[:2], 1) + _unit(*widths[1:], 1)
        layers.append(pool(3, 2, 1))
    return nn.Sequential(
        *layers, *_unit(192, 192, 3), *_unit(192, 192, 1), *_pooled_head(192, classes)
    )


def vgg16(classes: int) -> nn.Sequential:
    """Configuration D of Simonyan and Zisserman, with dense layers of 2,048."""
    layers: list[nn.Module] = []
    inputs = 3
    for width, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(repeats):
            layers += _unit(inputs, width, 3)
            inputs = width
        # Rounding up changes nothing at 32x32, and lets training start on smaller images.
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    layers.append(nn.Flatten())
    for inputs in (512, 2048):
        dense = nn.Linear(inputs, 2048, bias=False)
        layers += [dense, nn.BatchNorm1d(2048), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(2048, classes))


NETWORKS: dict[str, Callable[[int], nn.Sequential]] = {
    "allconv": allconv,
    "nin": nin,
    "vgg16": vgg16,
}
