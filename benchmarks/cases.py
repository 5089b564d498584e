"""The networks and images of the benchmarks. The peers' environment imports this too."""

import argparse
import csv
import runpy
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

IMAGENET_INPUT = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
RESNET_2B_INPUT = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}


@dataclass(frozen=True)
class Case:
    net: torch.nn.Module
    preprocessing: dict
    images: np.ndarray
    labels: np.ndarray


class Normalised(torch.nn.Module):
    """The network as peers take it: NCHW in 0..1."""

    def __init__(self, net, mean, std):
        super().__init__()
        self.net = net
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))
        self.eval()

    def forward(self, x):
        return self.net((x - self.mean) / self.std)


class Resnet2b(torch.nn.Module):
    """The adversarially trained network of the VNN-COMP benchmark, from its ONNX file's weights."""

    def __init__(self, path):
        import onnx

        super().__init__()
        for tensor in onnx.load(path).graph.initializer:
            values = torch.tensor(onnx.numpy_helper.to_array(tensor))
            self.register_buffer(tensor.name.replace(".", "_"), values)

    def _weights(self, name):
        return getattr(self, f"{name}_weight"), getattr(self, f"{name}_bias")

    def _conv(self, x, name, stride=1, padding=1):
        return functional.conv2d(x, *self._weights(name), stride, padding)

    def forward(self, x):
        x = self._conv(x, "conv1", 2).relu()
        branch = self._conv(self._conv(x, "layer1_0_conv1", 2).relu(), "layer1_0_conv2")
        x = (branch + self._conv(x, "layer1_0_shortcut_0", 2, 0)).relu()
        x = (self._conv(self._conv(x, "layer1_1_conv1").relu(), "layer1_1_conv2") + x).relu()
        x = functional.linear(x.flatten(1), *self._weights("linear1")).relu()
        return functional.linear(x, *self._weights("linear2"))


def as_floats(images):
    return (torch.from_numpy(images).permute(0, 3, 1, 2) / 255).contiguous()


def parser(description):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "net", help="nin, resnet20, a timm name, file.py:factory or resnet_2b.onnx"
    )
    arguments.add_argument("data", type=Path, help="an .npz, or a folder with labels.csv")
    arguments.add_argument("--nets", type=Path, help="the file that defines nin and resnet20")
    arguments.add_argument("--images", type=int, default=100, help="the first N that it gets right")
    arguments.add_argument("--device", default="cpu")
    return arguments


def network(arguments):
    """The module and its preprocessing. A factory's module takes 0..1."""
    if arguments.net in ("nin", "resnet20"):
        nets = runpy.run_path(str(arguments.nets))
        return nets[arguments.net](), nets[
            "NIN_INPUT" if arguments.net == "nin" else "RESNET_INPUT"
        ]
    if arguments.net.endswith(".onnx"):
        return Resnet2b(arguments.net), RESNET_2B_INPUT
    if ".py:" in arguments.net:
        path, factory = arguments.net.rsplit(":", 1)
        return runpy.run_path(path)[factory](), {"mean": (0.0,) * 3, "std": (1.0,) * 3}
    import timm

    return timm.create_model(arguments.net, pretrained=True), IMAGENET_INPUT


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def load(arguments):
    net, preprocessing = network(arguments)
    whole = Normalised(net, **preprocessing).to(arguments.device)
    right = []
    with torch.no_grad():
        for image, label in labelled(arguments.data):
            if whole(as_floats(image[None]).to(arguments.device)).argmax() == label:
                right.append((image, label))
            if len(right) == arguments.images:
                break
    return Case(net, preprocessing, *map(np.array, zip(*right, strict=True)))


def labelled(path):
    if path.is_file():
        with np.load(path) as archive:
            yield from zip(archive["images"], archive["labels"], strict=True)
        return
    for row in csv.DictReader((path / "labels.csv").read_text().splitlines()):
        image = np.array(Image.open(path / row["file"]).convert("RGB"))
        top, left = ((side - 224) // 2 for side in image.shape[:2])
        yield image[top : top + 224, left : left + 224], int(row["label"])
