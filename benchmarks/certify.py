"""What certificates cost, and whether attacks break any. docs/certify.md has the commands."""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

import pixelaudit as pa
from pixelaudit.core.logits import confidence_margin
from pixelaudit.deploy.module import Standalone
from pixelaudit.engine import plan

LATTICE_STEPS = 10


def speed(arguments: argparse.Namespace) -> None:
    """Certifying, against as many plain passes of the module in its best batch size."""
    bare = pa.load_model(arguments.model)
    model = pa.defended(bare, arguments.defence)
    started = time.process_time()
    result = pa.certify(model, arguments.data, limit=arguments.images, progress=False)
    seconds, passes = time.process_time() - started, arguments.images * model.masking.views
    height, width, channels = result.info.size
    rates = []
    for size in (16, 32, 64):
        batch = torch.rand(size, channels, height, width)
        with torch.inference_mode():
            bare.backend.module(batch)
            started = time.process_time()
            for _ in range(256 // size):
                bare.backend.module(batch)
        rates.append(256 / (time.process_time() - started))
    plain = passes / max(rates)
    print(f"certify {seconds:.1f} s, plain {plain:.1f} s: {seconds / plain:.2f}x")


def attacks(arguments: argparse.Namespace) -> None:
    """On the certified images with the least margin, in a run that spares none of them."""
    bare = pa.load_model(arguments.model, weights=arguments.weights)
    model, data = pa.prepare(pa.defended(bare, arguments.defence), arguments.data, limit=4)
    run = pa.open_run(arguments.run)
    given = [o for o in run.outcomes if o.status == pa.Status.CERTIFIED]
    given = sorted(given, key=lambda o: o.sample.confidence)[: arguments.images]
    images = np.stack([data.read(o.index) for o in given])
    labels, pixels = [o.label for o in given], model.masking.pixels
    module = Standalone(model, images[0])
    searches = [f"pixel-grad:pixels={pixels},queries={arguments.queries},give_up=false"]
    with patch.object(plan, "_worth_certifying", return_value=0):
        result = pa.audit(model, images, labels, searches, allow_chance=True, progress=False)
    print(result.to_frame().groupby(["attack", "status"]).queries.agg(["count", "sum"]))
    pairs = zip(images, labels, strict=True)
    margins = [whole_lattices(model, module, image, label) for image, label in pairs]
    print(f"Whole lattices: {sum(m <= 0 for m in margins)} fooled, least margin {min(margins):.3f}")


def whole_lattices(model: pa.Model, module: nn.Module, image: np.ndarray, label: int) -> float:
    """Gradient steps on every pixel of random lattices, which the proof covers too."""
    chosen = np.random.default_rng(0).permutation(model.masking.total)[: model.masking.pixels]
    is_free = torch.tensor(np.isin(model.masking.of_positions(*image.shape[:2]), chosen))
    changed, least = torch.tensor(image).permute(2, 0, 1)[None].float(), np.inf
    for step in range(LATTICE_STEPS):
        logits = module(changed.requires_grad_())
        least = min(least, confidence_margin(logits[0].detach().numpy(), label))
        loss = nn.functional.cross_entropy(logits, torch.tensor([label]))
        [slopes] = torch.autograd.grad(loss, changed)
        changed = (changed.detach() + 128 / (1 + step) * slopes.sign() * is_free).clamp(0, 255)
    return float(least)


def grey(arguments: argparse.Namespace) -> None:
    """Trains a small CNN on all but the first 1,000 digits, and tries every value on some."""
    data = pa.open_data(arguments.data)
    images = np.stack([data.read(index) for index in range(len(data))])
    inputs, labels = (
        torch.tensor(images).permute(0, 3, 1, 2) / 255,
        torch.tensor(data.labels).long(),
    )
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    optimiser = torch.optim.Adam(net.parameters(), 3e-3)
    for rows in torch.split(1000 + torch.randperm(len(images) - 1000), 32):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(inputs[rows]), labels[rows]).backward()
        optimiser.step()
    some, started = slice(arguments.images), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        result = pa.certify(net, images[some], labels[some], out=Path(folder), progress=False)
        seconds, frame = time.process_time() - started, result.to_frame()
        print(result)
    print(f"{seconds / (frame.status == 'certified').sum():.2f} s of CPU for each certified image")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["speed", "attacks", "grey"])
    parser.add_argument("data")
    parser.add_argument("--model", default="zoo:nin")
    parser.add_argument("--weights")
    parser.add_argument("--defence", default="masking")
    parser.add_argument("--run", help="for attacks: the folder that certify wrote")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--queries", type=int, default=200)
    given = parser.parse_args()
    {"speed": speed, "attacks": attacks, "grey": grey}[given.job](given)
