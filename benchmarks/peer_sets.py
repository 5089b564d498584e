"""Adversarial examples from ART, torchattacks and foolbox, set up soundly and with usual slips."""

import io
from collections.abc import Callable
from typing import NamedTuple

import cases
import foolbox
import numpy as np
import torch
import torchattacks
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier
from PIL import Image

# Each space's values are (RGB levels - zero) / unit. Written out here, apart from the product's.
SPACES = {
    "pixel": (0, 1),
    "unit": (0, 255),
    "tf": (127.5, 127.5),
    "caffe": ((123.68, 116.779, 103.939), 1),
    "imagenet": (255 * np.array((0.485, 0.456, 0.406)), 255 * np.array((0.229, 0.224, 0.225))),
}
STEPS = 3


class InSpace(torch.nn.Module):
    """The network as it would be if it had been trained in this space."""

    def __init__(self, net, space):
        super().__init__()
        self.net, self.is_bgr = cases.Normalised(net, **cases.IMAGENET_INPUT), space == "caffe"
        for name, values in zip(("zero", "unit"), SPACES[space], strict=True):
            self.register_buffer(name, torch.tensor(values).float().view(-1, 1, 1))
        self.eval().requires_grad_(False)

    def encode(self, images):
        values = (torch.from_numpy(images).permute(0, 3, 1, 2) - self.zero) / self.unit
        return (values.flip(1) if self.is_bgr else values).contiguous()

    def levels(self, values):
        return (values.flip(1) if self.is_bgr else values) * self.unit + self.zero

    def forward(self, values):
        return self.net(self.levels(values) / 255)


def art(eps, clip, kind=evasion.ProjectedGradientDescent):
    def run(model, x, y):
        ends = model.encode(np.uint8([0, 255]).repeat(3).reshape(2, 1, 1, 3)).numpy()
        classifier = PyTorchClassifier(
            model, torch.nn.CrossEntropyLoss(), x.shape[1:], 1000,
            clip_values=tuple(ends) if clip == "own" else clip,
        )  # fmt: skip
        usual = {"eps": eps, "eps_step": eps / 2, "max_iter": STEPS, "verbose": False}
        usual = {"eps": eps} if kind is evasion.FastGradientMethod else usual
        attack = kind(classifier, batch_size=8, **usual)
        return torch.from_numpy(attack.generate(x.numpy(), y.numpy())).float()

    return run


def tattacks(kind, *options):
    return lambda model, x, y: torch.cat(
        [kind(model, *options)(*part) for part in zip(x.split(8), y.split(8), strict=True)]
    )


def fool(eps, bounds, attack=None):
    attack = attack or foolbox.attacks.LinfPGD(rel_stepsize=0.5, steps=STEPS)
    return lambda model, x, y: attack(foolbox.PyTorchModel(model, bounds), x, y, epsilons=eps)[1]


def as_png(model, values):
    return model.levels(values).round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()


def as_png_unflipped(model, values):
    return as_png(model, values)[..., ::-1]


def as_jpeg(model, values):
    files = [io.BytesIO() for _ in values]
    for file, image in zip(files, as_png(model, values), strict=True):
        Image.fromarray(image).save(file, "JPEG")
    return np.stack([Image.open(file) for file in files])


class Recipe(NamedTuple):
    faults: str  # the codes that must be found; none for a sound set
    tool: str
    space: str
    attack: Callable
    save: Callable | None = None  # None keeps the floats
    budget: tuple = (("eps", 8 / 255),)

    def make(self, net, images, labels):
        """The clean and the perturbed set, as a user would have them."""
        model = InSpace(net, self.space)
        x = model.encode(images)
        torch.manual_seed(0)
        changed = self.attack(model, x, torch.from_numpy(labels)).detach()
        return (images, self.save(model, changed)) if self.save else (x, changed)


E, L2 = 8 / 255, (("eps", 3), ("norm", "l2"))
FGSM, PGD = torchattacks.FGSM, torchattacks.PGD
RECIPES = [
    Recipe("", "ART PGD", "caffe", art(8, "own")),
    Recipe("", "ART FGSM", "tf", art(2 * E, (-1, 1), evasion.FastGradientMethod), as_png),
    Recipe("", "ART FGSM", "pixel", art(8, (0, 255), evasion.FastGradientMethod)),
    Recipe("", "torchattacks PGD", "unit", tattacks(PGD, E, E / 2, STEPS)),
    Recipe("", "torchattacks FGSM", "unit", tattacks(FGSM, 2 * E), as_png, (("eps", 2 * E),)),
    Recipe("", "torchattacks L2", "unit", tattacks(torchattacks.PGDL2, 3, 2, STEPS), as_png, L2),
    Recipe("", "torchattacks OnePixel", "unit", tattacks(torchattacks.OnePixel, 1, 1, 5), as_png,
           (("pixels", 1),)),
    Recipe("", "foolbox PGD", "tf", fool(2 * E, (-1, 1))),
    Recipe("", "foolbox L2", "unit", fool(3, (0, 1), foolbox.attacks.FGM()), None, L2),
    Recipe("clip-range", "ART PGD", "caffe", art(8, (0, 1))),
    Recipe("clip-range", "ART FGSM", "tf", art(2 * E, (0, 1), evasion.FastGradientMethod), as_png),
    Recipe("clip-range", "ART FGSM", "pixel", art(8, (0, 1), evasion.FastGradientMethod)),
    Recipe("clip-range", "torchattacks FGSM", "imagenet", tattacks(FGSM, E)),
    Recipe("clip-range", "torchattacks FGSM", "tf", tattacks(FGSM, 2 * E), as_png),
    Recipe("clip-range blank", "torchattacks FGSM", "caffe", tattacks(FGSM, 8)),
    Recipe("epsilon-unit noise", "ART FGSM", "tf", art(8, (0, 1), evasion.FastGradientMethod)),
    Recipe("epsilon-unit noise", "torchattacks FGSM", "unit", tattacks(FGSM, 8), as_png),
    Recipe("epsilon-unit noise", "foolbox FGSM", "unit", fool(8, (0, 1), foolbox.attacks.FGSM())),
    Recipe("epsilon-unit lost-on-rounding", "ART FGSM", "caffe",
           art(E, "own", evasion.FastGradientMethod)),
    Recipe("epsilon-unit lost-on-rounding", "foolbox FGSM", "pixel",
           fool(E, (0, 255), foolbox.attacks.FGSM())),
    Recipe("epsilon-unit", "ART FGSM", "imagenet", art(E, "own", evasion.FastGradientMethod)),
    Recipe("lost-on-rounding", "foolbox DeepFool", "unit",
           fool(None, (0, 1), foolbox.attacks.L2DeepFoolAttack(steps=10, candidates=2)), None, ()),
    Recipe("lost-on-rounding", "torchattacks FGSM", "unit", tattacks(FGSM, 0.001), None, ()),
    Recipe("unchanged", "foolbox FGSM", "pixel", fool(E, (0, 255), foolbox.attacks.FGSM()), as_png),
    Recipe("unchanged", "torchattacks FGSM", "unit", tattacks(FGSM, E / 255), as_png),
    Recipe("unchanged", "ART FGSM", "caffe", art(E, "own", evasion.FastGradientMethod), as_png),
    Recipe("channel-order", "ART FGSM", "caffe", art(8, "own", evasion.FastGradientMethod),
           as_png_unflipped),
    Recipe("channel-order", "foolbox FGSM", "caffe", fool(8, (-124, 152), foolbox.attacks.FGSM()),
           as_png_unflipped),
    Recipe("channel-order", "torchattacks FGSM", "unit", tattacks(FGSM, E), as_png_unflipped),
    Recipe("out-of-range", "ART FGSM", "unit", art(E, None, evasion.FastGradientMethod)),
    Recipe("out-of-range", "foolbox FGSM", "caffe", fool(8, (-124, 152), foolbox.attacks.FGSM())),
    Recipe("over-budget", "foolbox FGSM", "unit", fool(2 * E, (0, 1), foolbox.attacks.FGSM())),
    Recipe("over-budget", "ART FGSM", "unit", art(2 * E, (0, 1), evasion.FastGradientMethod)),
    Recipe("over-budget", "torchattacks FGSM", "unit", tattacks(FGSM, E), as_jpeg),
]  # fmt: skip
