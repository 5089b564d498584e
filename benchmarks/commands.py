"""Times each command and its Python call, on networks and images that nothing was tuned on."""

import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from skimage import data
from torch import nn

import pixelaudit as pa

# Side, channels, classes, layers and images.
CASES = {
    "one": (8, 1, 2, 2, 1),
    "many": (8, 1, 2, 2, 10_000),
    "middle": (96, 3, 100, 5, 100),
    "large": (512, 3, 1000, 7, 4),
}
ATTACKS = ["pixel", "pgd:eps=2/255"]


def crops(side, channels, count):
    rng, photo = (
        np.random.default_rng(0),
        np.hstack([data.astronaut(), data.immunohistochemistry()]),
    )
    corners = rng.integers(np.subtract(photo.shape[:2], side) + 1, size=(count, 2))
    return np.stack([photo[y : y + side, x : x + side, :channels] for y, x in corners])


def network(case):
    """Random weights, with batch norm fitted so that its answers depend on the image."""
    side, channels, classes, depth, _ = CASES[case]
    torch.manual_seed(0)
    layers, widths = [], [channels, *(min(16 * 2**layer, 128) for layer in range(depth))]
    for layer in range(depth):
        conv = nn.Conv2d(*widths[layer : layer + 2], 3, 2 if layer else 1, 1)
        layers += [conv, nn.BatchNorm2d(conv.out_channels, momentum=1), nn.ReLU()]
    head = nn.Flatten(), nn.BatchNorm1d(widths[-1], momentum=1), nn.Linear(widths[-1], classes)
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *head)
    with torch.no_grad():
        net(torch.from_numpy(crops(side, channels, 2**12 // side)).permute(0, 3, 1, 2) / 255)
    return net.eval()


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def bare_cost(net, images, frame):
    """Of the run's queries and gradient passes on the plain module, at its best batch size."""
    inputs = (torch.from_numpy(images).permute(0, 3, 1, 2) / 255).contiguous()
    sizes = [2**22 // images[0].size // 4**step or 1 for step in range(4)]
    batches = [inputs[np.arange(size) % len(inputs)].requires_grad_() for size in 2 * sizes]
    net.requires_grad_(False)
    forward = min(seconds(lambda b=b: net(b.detach())) / len(b) for b in batches)
    both = min(seconds(lambda b=b: net(b).sum().backward()) / len(b) for b in batches)
    return frame.queries.sum() * forward + frame.gradients.sum() * both


def measure(case):
    side, channels, *_, count = CASES[case]
    net, images = network(case), crops(side, channels, count)
    np.save("x.npy", images), np.save("one.npy", images[:1]), np.save("y.npy", images ^ 1)
    torch.save(net, "net.pt")
    Path("m.py").write_text("import torch\nf = lambda: torch.load('net.pt', weights_only=False)\n")
    quiet, few = {"progress": False}, {"defences": ["median"], "detectors": [], "limit": 2}
    jobs = {
        "run m.py:f x.npy -a pixel -a pgd:eps=2/255 --out cli": lambda: pa.audit(
            net, images, attacks=ATTACKS, out="api", **quiet
        ),
        "report cli": lambda: pa.open_run("api").report(),
        "export cli cli.csv": lambda: pa.open_run("api").export("api.csv"),
        "compare api cli": lambda: pa.compare("cli", "api"),
        "transfer cli m.py:f": lambda: pa.transfer("api", net, **quiet),
        "defend cli --defence median --limit 2": lambda: pa.defend("api", net, **few, **quiet),
        "inspect x.npy y.npy": lambda: pa.inspect("x.npy", "y.npy"),
        "map m.py:f one.npy": lambda: pa.pixel_map(net, images[0], **quiet),
    }
    for command, call in jobs.items():
        words = [sys.executable, "-m", "pixelaudit", *command.split()]
        cli = seconds(lambda words=words: subprocess.run(words, check=True, capture_output=True))
        print(f"{case:7}{words[3]:9} command {cli:5.1f} s, call {seconds(call):5.2f} s", flush=True)
    frame = pa.open_run("api").to_frame()
    fooled = (frame.status == "fooled").mean()
    print(f"{case:7}bare model {bare_cost(net, images, frame):.2f} s; {fooled:.0%} fooled")


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with TemporaryDirectory() as scratch, chdir(scratch):
            measure(name)
