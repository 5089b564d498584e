"""Times one audit in this working tree and at an earlier commit, in turns, for some seeds.

Each turn has a process of its own. The time is that of `pa.audit` after a small first audit, and
the memory is the process's peak.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]


def tiny_network(images):
    """Two small convolutions, whose classes come out about equally often."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 10, 3, 2), nn.AdaptiveMaxPool2d(1)
    net = nn.Sequential(*layers, nn.Flatten()).eval()
    with torch.no_grad():
        net[2].bias -= net(torch.from_numpy(images[:64, :32, :32]).permute(0, 3, 1, 2) / 255).mean(
            0
        )
    return net


def linear_network(images):
    import torch
    from torch import nn

    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(images[0].size, 10)).eval()
    with torch.no_grad():
        net[1].bias -= net(torch.from_numpy(images[:64]).permute(0, 3, 1, 2) / 255).mean(0)
    return net


def one_turn(arguments):
    import numpy as np

    import pixelaudit as pa

    with np.load(arguments.data) as archive:
        images, labels = (
            archive[name][: max(arguments.images, 64)] for name in ("images", "labels")
        )
    if arguments.net in MADE_HERE:
        model, labels = MADE_HERE[arguments.net](images), None
    else:
        model, labels = pa.load_model(arguments.net), labels[: arguments.images]
    warm_up = ["pixel:queries=32", "fgsm"]
    pa.audit(model, images[:4], attacks=warm_up, allow_chance=True, progress=False)
    images = images[: arguments.images].repeat(arguments.zoom, 1).repeat(arguments.zoom, 2)
    started = time.perf_counter()
    result = pa.audit(model, images, labels, arguments.attack, seed=arguments.seed, progress=False)
    seconds, frame = time.perf_counter() - started, result.to_frame()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    passes = int((frame.queries + frame.gradients).sum())
    standing = [rate.count for rate in result.summary().accuracy.values()]
    fooled = int((frame.status == "fooled").sum())
    print(json.dumps([seconds, fooled, passes, peak, standing]))


MADE_HERE = {"tiny": tiny_network, "linear": linear_network}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("net", help="tiny, linear, or a model as the command takes it")
    parser.add_argument("data", type=Path, help="an .npz of images and labels")
    parser.add_argument("attack")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--zoom", type=int, default=1, help="enlarges the images this many times")
    parser.add_argument("--seed", type=int, help="runs this one turn alone")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.seed is not None:
        one_turn(arguments)
        sys.exit()
    with TemporaryDirectory() as earlier:
        source = subprocess.check_output(["git", "archive", arguments.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=source, check=True)
        turns = {arguments.commit: [], "this tree": []}
        for seed in range(arguments.seeds):
            for own, tree in zip(turns.values(), (Path(earlier), ROOT), strict=True):
                command = [sys.executable, *sys.argv, "--seed", str(seed)]
                settings = os.environ | {"PYTHONPATH": str(tree / "src")}
                own.append(json.loads(subprocess.check_output(command, env=settings)))
    then = sum(turn[0] for turn in turns[arguments.commit])
    for name, own in turns.items():
        seconds, fooled, passes, peaks, standing = zip(*own, strict=True)
        print(
            f"{name}: {sum(seconds) / len(own):.2f} s ({then / sum(seconds):.2f}x), "
            f"fooled {fooled}, queries {passes}, "
            f"peak {max(peaks):.2f} GB; still right in each row: {standing}"
        )
