"""Robust accuracy by the authors' standard AutoAttack, and by one of our attacks, with their times.

Both get the first images of the data, right or wrong, in float32 unless our attack chooses less.
AutoAttack's examples are floats, so each is also judged as an 8-bit image within the budget.
"""

from collections import Counter
from fractions import Fraction
from itertools import islice
from pathlib import Path

import cases
import numpy as np
import torch
from cases import now

import pixelaudit as pa
from pixelaudit.core.threat import threat_model_for_eps
from pixelaudit.models.torch_module import true_float32


def count_passes(model):
    """From now on, the images that go through `model` in each direction."""
    passes = Counter(forward=0, backward=0)

    def count(module, inputs, logits):
        passes["forward"] += len(logits)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: passes.update(backward=len(gradient)))

    model.register_forward_hook(count)
    return passes


def as_8_bits(changed, clean, threat):
    """Both come, and it goes, as NCHW in 0..1."""
    changed, clean = (images.permute(0, 2, 3, 1) * 255 for images in (changed, clean))
    clean = clean.round()
    delta = threat.quantise(threat.project(changed - clean, clean), clean)
    assert (threat.size(delta) <= threat.radius).all()
    return (clean + delta).permute(0, 3, 1, 2) / 255


def run_autoattack(model, images, labels, arguments):
    from pyautoattack import AutoAttack

    device, eps = torch.device(arguments.device), float(arguments.eps)
    clean, labels = cases.as_floats(images).to(device), torch.from_numpy(labels).to(device)
    model = model.to(device).requires_grad_(False)  # spares it gradients for the weights

    def is_right(floats):
        answers = torch.cat([model(part).argmax(1) for part in floats.split(arguments.batch)])
        return (answers == labels).numpy(force=True)

    norm = arguments.norm.capitalize()
    attack = AutoAttack(model, norm=norm, eps=eps, seed=0, version="standard", device=device)
    with true_float32(device):
        is_correct, passes = is_right(clean), count_passes(model)
        started = now()
        changed, _ = attack.run_standard_evaluation(clean, labels, batch_size=arguments.batch)
        facts = {"seconds": now() - started, **passes}
        rounded = as_8_bits(changed, clean, threat_model_for_eps(arguments.norm, eps))
        return facts | {
            "correct": is_correct,
            "fooled_as_floats": is_correct & ~is_right(changed),
            "fooled_in_8_bits": is_correct & ~is_right(rounded),
            "hardware": torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"{torch.get_num_threads()} CPU threads",
        }


def autoattack_result(net, preprocessing, images, labels, arguments):
    job = f"{Path(arguments.net).name} {arguments.norm} {arguments.eps}"
    if arguments.saved and arguments.saved.exists():
        with np.load(arguments.saved) as archive:
            result = dict(archive)
        if result["job"] != job or not np.array_equal(result["labels"][: len(labels)], labels):
            raise SystemExit(f"{arguments.saved} holds other images or settings: {result['job']}")
        return result
    result = run_autoattack(cases.Normalised(net, **preprocessing), images, labels, arguments)
    result |= {"job": job, "labels": labels}
    if arguments.saved:
        np.savez_compressed(arguments.saved, **result)
    return result


if __name__ == "__main__":
    parser = cases.parser(__doc__)
    parser.add_argument("--norm", choices=["linf", "l2"], default="linf")
    parser.add_argument("--eps", type=Fraction, default=Fraction(8, 255))
    parser.add_argument("--attack", help="ours, with the same norm and eps, as in apgd:eps=8/255")
    parser.add_argument("--batch", type=int, default=250, help="AutoAttack's")
    parser.add_argument("--saved", type=Path, help="an .npz for AutoAttack's result, to reuse")
    arguments = parser.parse_args()
    first = islice(cases.labelled(arguments.data), arguments.images)
    images, labels = map(np.array, zip(*first, strict=True))
    net, preprocessing = cases.network(arguments)

    theirs = autoattack_result(net, preprocessing, images, labels, arguments)
    correct, as_floats, in_8_bits = (
        theirs[name][: len(images)] for name in ("correct", "fooled_as_floats", "fooled_in_8_bits")
    )
    print(f"{theirs['job']}: {correct.mean():.1%} of {len(images)} images are right")
    print(
        f"AutoAttack: {(correct & ~as_floats).mean():.1%} robust to its floats, and "
        f"{(correct & ~in_8_bits).mean():.1%} in 8 bits; for {len(theirs['labels'])} images, "
        f"{theirs['seconds']:.1f} s on {theirs['hardware']}, {theirs['forward']:,} forward and "
        f"{theirs['backward']:,} backward passes"
    )
    if arguments.attack:
        started = now()
        if arguments.net.endswith(".onnx"):  # the file itself, as its user would give it
            model = pa.load_model(arguments.net, **preprocessing)
        else:
            model = pa.load_model(net, device=arguments.device, **preprocessing)
        result = pa.audit(model, images, labels, arguments.attack, progress=False)
        seconds, frame = now() - started, result.to_frame()
        fooled = (frame.status == "fooled").to_numpy(bool)
        print(
            f"{arguments.attack}: {(frame.status == 'not_found').mean():.1%} robust; "
            f"{seconds:.1f} s, {frame.queries.sum():,} queries and {frame.gradients.sum():,} "
            f"gradients; it missed {(in_8_bits & ~fooled).sum()} of AutoAttack's 8-bit examples, "
            f"and found {(fooled & ~in_8_bits).sum()} others"
        )
