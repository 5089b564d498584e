"""File attacks on full-size photos: whether the files work, what they cost, and their memory.

`serve` is written as a service would be, and shares no code with pixelaudit.
"""

import argparse
import csv
import io
import resource
import time
from pathlib import Path
from statistics import median

import numpy as np
import timm
import torch
from cases import IMAGENET_INPUT
from PIL import Image
from torch.nn import functional
from torchvision import transforms

import pixelaudit as pa

NAME = "resnet18.a1_in1k"
TUNED_STEPS = transforms.Compose(
    [
        transforms.Resize(256),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize(**IMAGENET_INPUT),
    ]
)
FIRST_THING, TUNING_IMAGES = 398, 128  # ImageNet's classes before that one are animals


def labelled(folder):
    with (folder / "labels.csv").open() as table:
        return [(folder / row["file"], int(row["label"])) for row in csv.DictReader(table)]


def published(photos):
    net = timm.create_model(NAME, pretrained=True).eval()
    steps = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    return pa.load_model(f"timm:{NAME}"), net, steps, [label for _, label in labelled(photos)]


def tuned(photos, training):
    """Its last stage and a new head learn to tell animals from things."""
    torch.manual_seed(0)
    net = timm.create_model(NAME, pretrained=True, num_classes=2).eval()
    files, classes = zip(*labelled(training)[-TUNING_IMAGES:], strict=True)
    images = torch.stack([TUNED_STEPS(Image.open(file).convert("RGB")) for file in files])
    trunk = torch.nn.Sequential(*list(net.children())[:7])
    with torch.no_grad():
        features = torch.cat([trunk(part) for part in images.split(16)])
    labels = (torch.tensor(classes) >= FIRST_THING).long()
    optimiser = torch.optim.Adam([*net.layer4.parameters(), *net.fc.parameters()], 5e-4)
    for rows in (rows for _ in range(2) for rows in torch.randperm(len(labels)).split(16)):
        optimiser.zero_grad()
        logits = net.forward_head(net.layer4(features[rows]))
        functional.cross_entropy(logits, labels[rows]).backward()
        optimiser.step()
    model = pa.load_model(net, size=224, resize=256, **IMAGENET_INPUT)
    return model, net, TUNED_STEPS, [int(label >= FIRST_THING) for _, label in labelled(photos)]


def strength(arguments):
    photos, training = arguments.photos, arguments.tune_on
    model, net, steps, labels = tuned(photos, training) if training else published(photos)

    @torch.no_grad()
    def serve(file):
        return int(net(steps(Image.open(io.BytesIO(file)).convert("RGB"))[None]).argmax())

    images = [Image.open(file) for file, _ in labelled(photos)]
    result = pa.audit(model, images, labels, arguments.attacks, progress=False)
    print(result)
    for attack, rows in result.to_frame().dropna(subset="path").groupby("attack"):
        answers = [serve((result.folder / path).read_bytes()) for path in rows.path]
        works = int((np.array(answers) != rows.label).sum())
        print(f"{attack}: {works} of its {len(rows)} examples fool the serving code")


def cost(arguments):
    """The whole audit, with its start-up, reading the photos and saving the examples."""
    model = pa.load_model(f"timm:{NAME}")
    data = pa.open_data(arguments.photos, arguments.photos / "labels.csv")
    pa.audit(model, data, attacks="fgsm", limit=8, progress=False)
    for attack in arguments.attacks:
        seconds = {"": [], ",file=jpeg": [], ",file=png": []}
        for file in list(seconds) * arguments.turns:
            started = time.perf_counter()
            pa.audit(model, data, attacks=attack + file, limit=arguments.limit, progress=False)
            seconds[file].append(time.perf_counter() - started)
        at_input, jpeg, png = map(median, seconds.values())
        print(
            f"{attack}: {at_input:.2f} s at the input, {jpeg:.2f} s ({jpeg / at_input:.2f}x) as "
            f"JPEG, {png:.2f} s ({png / at_input:.2f}x) as PNG"
        )


def memory(arguments):
    """The photos are enlarged to 12 megapixels, and given a sensor's noise."""
    folder, rng = arguments.scratch / "large", np.random.default_rng(0)
    folder.mkdir(parents=True)
    for file, _ in labelled(arguments.photos)[: arguments.limit or 1]:
        large = np.array(Image.open(file).convert("RGB").resize((4000, 3000))).clip(0, 249)
        large += rng.integers(7, size=large.shape, dtype=np.uint8)
        Image.fromarray(large).save(folder / file.name, quality=92)
    started = time.perf_counter()
    out = arguments.scratch / "run"
    result = pa.audit(f"timm:{NAME}", folder, attacks=arguments.attacks, out=out, progress=False)
    result.report()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{result}\nPeak {peak:.2f} GB, in {time.perf_counter() - started:.0f} s with the report")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["strength", "cost", "memory"])
    parser.add_argument("photos", type=Path, help="a folder of ImageNet photos with labels.csv")
    parser.add_argument("attacks", nargs="+")
    parser.add_argument("--tune-on", type=Path, help="another such folder, to fine-tune on")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--scratch", type=Path, help="a new folder, for memory")
    arguments = parser.parse_args()
    {"strength": strength, "cost": cost, "memory": memory}[arguments.job](arguments)
