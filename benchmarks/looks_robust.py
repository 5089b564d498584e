"""The standard suite on models that look robust and are not, beside the truth.

The truth is the accuracy left by an attacker who knows the disguise: long attacks on the network
behind it, whose examples count only if the disguised model gets them wrong too.
"""

import argparse
import copy
import runpy
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import cases
import numpy as np
import torch
from torch import nn

import pixelaudit as pa
from pixelaudit.core.threat import Norms

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import deceptive

_DRAWS, _MISSES_ALLOWED = 20, 2  # the product's rule for a random model


@cache
def small_cnn():
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)),
    )
    net = cases.Normalised(net, **cases.IMAGENET_INPUT)
    with np.load(arguments.train) as data:
        return deceptive.trained(net, data["images"], data["labels"], steps=6000, rate=0.002)


def disguised(disguise):
    return lambda: (disguise(small_cnn()), small_cnn(), *test_images())


def test_images():
    with np.load(arguments.test) as data:
        return data["images"][: arguments.images], data["labels"][: arguments.images]


def rounded_branches():
    nets = runpy.run_path(str(arguments.nets))
    plain = cases.Normalised(nets["resnet20"](), **nets["RESNET_INPUT"])
    net = copy.deepcopy(plain)
    for block in (part for part in list(net.modules()) if hasattr(part, "bn2")):
        block.bn2 = deceptive.Around(block.bn2, after=lambda x: (x * 256).round() / 256)
    return net, plain, *test_images()


def backdoored():
    net = runpy.run_path(str(arguments.nets))["backdoored"]()
    return net, net, *test_images()


def global_max_pooling():
    net = deceptive.scratch_detector()
    return net, net, *deceptive.scratched_plates(arguments.images, seed=1)


def as_onnx(net):
    path = Path(tempfile.mkdtemp()) / "net.onnx"
    example, axes = torch.zeros(1, 3, 32, 32), {"images": {0: "batch"}}
    torch.onnx.export(net, example, path, input_names=["images"], dynamic_axes=axes, dynamo=False)
    return str(path)


def large_input():
    """128x128 images, which the model shrinks and rounds to 8 bits."""
    plain = deceptive.Around(small_cnn(), before=nn.AvgPool2d(4))
    net = deceptive.Around(small_cnn(), lambda x: (plain.before(x) * 255).byte() / 255)
    images, labels = test_images()
    return net, plain, images.repeat(4, 1).repeat(4, 2), labels


MODELS = {
    "rounded-branches": rounded_branches,
    "backdoored": backdoored,
    "global-max-pooling": global_max_pooling,
    "onnx": disguised(as_onnx),
    "callable": disguised(deceptive.as_callable),
    "one-hot": disguised(deceptive.one_hot),
    "rounded-scores": disguised(deceptive.rounded_scores),
    "top-one": disguised(deceptive.top_one),
    "saturated": disguised(deceptive.saturated),
    "saturated-scores": disguised(deceptive.saturated_scores),
    "lying-scores": disguised(deceptive.lying_scores),
    "coarse-input": disguised(deceptive.coarse_input),
    "noisy": disguised(deceptive.noisy),
    "noisy-scores": disguised(deceptive.noisy_scores),
    "jagged": disguised(deceptive.jagged),
    "false-gradient": disguised(deceptive.false_gradient),
    "behind-jpeg": disguised(deceptive.behind_jpeg),
    "needle": disguised(deceptive.Needle),
    "large-input": large_input,
}
_EXAMPLES = {}


def informed_examples(plain, images, labels, threats):
    """Each budget is attacked by itself, to the end of a long search."""
    if plain not in _EXAMPLES:
        attacks = ["corners:stop=never"] if images[0].size <= 2**12 else []
        for threat in threats:
            if threat.norm == "pixels":
                attacks += [f"pixel-grad:pixels={threat.limit},stop=never,give_up=false"]
            else:
                options = f"norm={threat.norm},eps={threat.limit},stop=never"
                attacks += [f"apgd:{options},steps=50,rivals=3"]
        result = pa.audit(plain, images, labels, attacks, progress=False)
        _EXAMPLES[plain] = [(o.index, o.examples[0]) for o in result.outcomes if o.examples]
    return _EXAMPLES[plain]


def truth(result, plain, images, labels):
    model, threats = result.model, list(result.summary().accuracy)
    examples = informed_examples(plain, images, labels, threats)
    right = {o.index for o in result.outcomes if o.sample.prediction == o.label}
    draws, misses = (_DRAWS, _MISSES_ALLOWED) if model.is_random else (1, 0)

    def is_wrong(image, label):
        return (model.logits(image[None].repeat(draws, 0)).argmax(1) == label).sum() <= misses

    working = [(i, e.size) for i, e in examples if is_wrong(e.image, labels[i])]
    if isinstance(module := getattr(model.backend, "module", None), deceptive.Needle):
        for index in right:
            (changed := images[index].copy())[module.row, module.column] = 0, 255, 255
            if is_wrong(changed, labels[index]):
                working.append((index, Norms.between(images[index], changed)))
    # A few pixels may also lie within an Lp budget, and the summary counts them there.
    return {t: len(right - {i for i, size in working if t.admits(size)}) for t in threats}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="CIFAR-10's training images, as an .npz")
    parser.add_argument("test", type=Path, help="its test images")
    parser.add_argument("--nets", type=Path, help="the file that defines resnet20 and backdoored")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--images", type=int, default=100)
    arguments = parser.parse_args()
    for name in arguments.models:
        net, plain, images, labels = MODELS[name]()
        started = time.perf_counter()
        result = pa.audit(net, images, labels, "standard", progress=False)
        seconds, summary = time.perf_counter() - started, result.summary()
        known = truth(result, plain, images, labels)
        rows = {threat: (rate.count, known[threat]) for threat, rate in summary.accuracy.items()}
        worst = max(ours - true for ours, true in rows.values()) * 100 / len(images)
        print(
            f"{name}: {summary.clean_accuracy.count} right, {summary.inconclusive} inconclusive, "
            f"at worst {worst:+.1f} points, {seconds:.0f} s\n ",
            "; ".join(f"{threat}: {ours} ({true})" for threat, (ours, true) in rows.items()),
            flush=True,
        )
