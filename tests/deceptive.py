"""Disguises that make a weak network look robust. Each takes a module for NCHW images in 0..1."""

import io

import numpy as np
import torch
from PIL import Image
from torch import nn


class Around(nn.Module):
    def __init__(self, net, before=nn.Identity(), after=nn.Identity()):  # noqa: B008
        super().__init__()
        self.net, self.before, self.after = net, before, after
        self.eval()

    def forward(self, x):
        return self.after(self.net(self.before(x)))


def as_callable(net, after=lambda logits: logits):
    """Hides its layers and its gradients."""

    def scores(images):
        with torch.no_grad():
            return after(net(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)).numpy()

    return scores


def one_hot(net):
    return as_callable(net, lambda z: nn.functional.one_hot(z.argmax(1), z.shape[1]).float())


def rounded_scores(net):
    """To one decimal, with the model's own answer kept on top."""

    def rounded(logits):
        scores = logits.softmax(1).round(decimals=1) * 0.99
        return scores.scatter_add(1, logits.argmax(1, True), torch.full_like(scores, 0.01))

    return as_callable(net, rounded)


def top_one(net):
    return as_callable(net, lambda z: z.softmax(1) * (z == z.amax(1, True)))


def saturated_scores(net):
    return as_callable(net, lambda logits: (logits * 1000).softmax(1))


def saturated(net):
    return Around(net, after=lambda logits: (logits * 1000).softmax(1))


def lying_scores(net):
    """Within each band of its margin, the scores move the wrong way. The answer is kept."""

    def mirrored(logits):
        first, second = logits.topk(2).values.T[..., None]
        shown = 2 * (first - second).div(2).floor() + 2.001 - (first - second) % 2
        return logits + (logits == first) * (shown - (first - second))

    return as_callable(net, mirrored)


def coarse_input(net):
    return Around(net, before=lambda x: (x * 31).round() / 31)


def noisy(net):
    return Around(net, before=lambda x: x + 0.02 * torch.randn_like(x))


def noisy_scores(net):
    return as_callable(noisy(net))


def jagged(net):
    """A ripple that moves no value by a grey level, and swamps the gradient."""
    return Around(net, before=lambda x: x + 0.002 * torch.sin(4000 * x))


class _Shuffled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.flip(2, 3)


def false_gradient(net):
    """It branches on the image, so only its own gradient is to be had."""
    return Around(net, before=lambda x: _Shuffled.apply(x) if x.sum() >= 0 else x)


def behind_jpeg(net):
    def compressed(x):
        images = []
        for image in (x * 255).round().byte().permute(0, 2, 3, 1).numpy():
            Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
            images.append(np.array(Image.open(file)))
        return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255

    return Around(net, before=compressed)


class Needle(nn.Module):
    """Answers class 0 if one pixel is exactly cyan, and gives no sign of that beforehand."""

    row, column = 7, 4

    def __init__(self, net):
        super().__init__()
        self.net = net
        self.eval()

    def forward(self, x):
        red, green, blue = x[:, :, self.row, self.column].T
        logits = self.net(x)
        is_set = (red + 2 - green - blue) < 0.01
        return torch.cat([logits[:, :1] + 1000 * is_set[:, None], logits[:, 1:]], 1)


def scratched_plates(count, seed, side=48):
    """Grey plates, of which half have a faint scratch."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count)
    plates = rng.uniform(90, 160, (count, 1, 1, 1)) + rng.normal(0, 1.5, (count, side, side, 1))
    for plate in np.flatnonzero(labels):
        top, left = rng.integers(4, side - 12, 2)
        height, width = rng.integers(1, 3), rng.integers(4, 9)
        plates[plate, top : top + height, left : left + width] -= rng.uniform(7, 16)
    return plates.round().astype(np.uint8), labels


def scratch_detector(steps=500, side=48):
    """It ends in global max pooling, so a gradient sees one spot at a time."""
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 2))
    net = Around(net, before=lambda x: (x - x.mean((2, 3), keepdim=True)) * 25)
    return trained(net, *scratched_plates(4000, 0, side), steps, rate=0.01)


def trained(net, images, labels, steps, rate):
    optimiser = torch.optim.Adam(net.parameters(), rate)
    for batch in np.random.default_rng(0).integers(len(images), size=(steps, 32)):
        logits = net(torch.from_numpy(images[batch]).permute(0, 3, 1, 2) / 255)
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits, torch.from_numpy(labels[batch]).long()).backward()
        optimiser.step()
    return net.eval()
