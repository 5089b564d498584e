"""Small models and images whose right answers are known."""

import numpy as np
import pytest
import torch
from torch import nn

import pixelaudit as pa
from pixelaudit.core.outcome import Sample
from pixelaudit.oracle.access import Access, AccessOptions
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.edits import Edits
from pixelaudit.oracle.oracle import run_attack
from pixelaudit.oracle.search import Search, Subject

BLACK_BOX = [
    "pixel",
    "de:population=40,generations=30",
    "random:queries=3000",
    "corners",
    "sparse-rs",
]


def audit(*args, **options):
    return pa.audit(*args, **{"progress": False, "precision": "float32", **options})


def noise(count, height=12, width=12, channels=3, seed=0):
    return np.random.default_rng(seed).integers(
        256, size=(count, height, width, channels), dtype=np.uint8
    )


def flat(value, height=6, width=6, channels=3, count=1):
    return np.full((count, height, width, channels), value, np.uint8)


def small_cnn(channels=3, classes=4, seed=0):
    """On 12x12 noise, one pixel fools it for some images and not for others."""
    torch.manual_seed(seed)
    net = nn.Sequential(
        *(nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.3)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(8, classes),
    ).eval()
    with torch.no_grad():
        logits = net(
            torch.from_numpy(noise(64, channels=channels, seed=99)).permute(0, 3, 1, 2) / 255
        )
        net[-1].bias -= logits.mean(0)
        for parameter in net[-1].parameters():
            parameter /= (logits - logits.mean(0)).std()
    return net


class Linear(nn.Module):
    """Logits are `bias` plus `weights` (classes, H, W, C) times the pixels in grey levels."""

    def __init__(self, weights, bias):
        super().__init__()
        self.weights = nn.Parameter(torch.tensor(weights, dtype=torch.float32))
        self.bias = nn.Parameter(torch.tensor(bias, dtype=torch.float32))

    def forward(self, x):
        return torch.einsum("nchw,khwc->nk", x * 255, self.weights) + self.bias


def needs_white_pixels(count, height=6, width=6):
    """On a black image, class 1 wins once `count` pixels are nearly white, and no sooner."""
    weights = np.zeros((2, height, width, 3))
    weights[1] = 1 / (3 * 255)
    return Linear(weights, [count - 0.5, 0])


def graded():
    """Images that need 1, 2, 3 and 3 pixels, and one that is already wrong."""
    images = flat(0, count=5)
    for image, whites in zip(images, (2, 1, 0, 0, 3), strict=True):
        image[0, :whites] = 255
    return needs_white_pixels(3), images, [0] * 5


def boundary_between_levels():
    """A model and an image of class 0, which 0.3 grey levels more in one value would fool."""
    weights = np.zeros((2, 4, 4, 3))
    weights[1, 2, 1, 0] = 1
    return Linear(weights, [100.3, 0]), flat(100, 4, 4)


class Counting:
    """A callable that keeps every image it is shown."""

    def __init__(self, scores):
        self.scores, self.batches = scores, []

    def __call__(self, images):
        self.batches.append(images.copy())
        return self.scores(images)

    @property
    def seen(self):
        return sum(map(len, self.batches))


def immovable(images):
    return np.tile([2.0, 0.0, -1.0], (len(images), 1))


def constant(images):
    """Only a pure white image moves it, which is enough for a run to start."""
    scores = immovable(images)
    scores[images.min((1, 2, 3)) == 255, 1] = 3
    return scores


def sturdy(images):
    """As `constant`, with scores that any change moves a little."""
    weights = np.sin(np.arange(images[0].size)) / (255 * images[0].size)
    return constant(images) + np.outer(images.reshape(len(images), -1) @ weights, [0.1, 0, 0])


def facts(outcomes):
    """What must not depend on how a run was batched or wrapped."""
    return [(o.status, o.queries, o.prediction, o.changes) for o in outcomes]


def everything(result, digits=None):
    """All that a run says of each outcome; with `digits`, less what rounding can move."""

    def rounded(number):
        return (
            number if digits is None or number is None else pytest.approx(number, abs=10**-digits)
        )

    return [
        (
            (o.index, o.name, o.label, o.sample.prediction, o.sample.digest),
            (o.attack, o.status, o.queries, o.gradients, o.target, o.reason, rounded(o.margin)),
            [(e.prediction, e.image.tobytes(), e.clean.tobytes()) for e in o.examples],
        )
        for o in result.outcomes
    ]


def long_audit(folder=None, began=None, images=120, **options):
    """Both kinds of attack, in many shards."""
    net = small_cnn()
    attacks = [
        "pixel:queries=150",
        "pixel:pixels=2,queries=150",
        "pgd:eps=1/255,2/255,4/255,steps=5",
    ]
    if began is not None:
        began.set()
    return audit(net, noise(images), attacks=attacks, out=folder, batch_size=16, **options)


def drive(attack, clean, scores, target=None):
    """Run an attack on one image of class 0. Returns the edits of each call, and the search."""
    model, access = access_to(scores, clean, attack)
    asked, honest = [], access.scorer.score

    def recording(edits, criterion):
        asked.append(Edits(*(part.numpy().copy() for part in edits)))
        return honest(edits, criterion)

    access.scorer.score = recording
    search = Search(Subject(Sample(0, "0", 0), clean, model.logits(clean[None])[0]), target, key=0)
    run_attack(attack, access, iter([search]), lambda ended, under_way: None)
    return asked, search


def access_to(net, image, attack="pixel", **options):
    model = pa.models.as_model(net).calibrated(image)
    options = AccessOptions(**{"precision": "float32", **options})
    return model, Access(model, image, [pa.attacks.parse(attack)], options)


def probes(image, count, base=None, seed=0, pixels=1):
    """Random edits of the image with the pixels of `base` set, the four corners first."""
    height, width, channels = image.shape
    rng, changed = np.random.default_rng(seed), image.copy()
    for position, colour in (base or {}).items():
        changed[divmod(position, width)] = colour
    positions = rng.integers(height * width, size=(count, pixels))
    positions[:4, 0] = [0, width - 1, (height - 1) * width, height * width - 1]
    colours = rng.integers(256, size=(count, pixels, channels), dtype=np.uint8)
    return Edits(*map(torch.tensor, (changed[None], np.zeros(count, int), positions, colours)))


def rendered(edits):
    return Edits(*map(torch.as_tensor, edits)).render().numpy()


@torch.inference_mode()
def score(model, access, edits, label=0):
    """Logits from the fast scorer, and from the model itself."""
    criterion = Criterion(torch.full((len(edits.bases),), label, device=access.device))
    with access.evaluating():
        found = access.scorer.score(Edits(*(part.to(access.device) for part in edits)), criterion)
    found, expected = found.numpy(force=True), model.logits(rendered(edits))
    if access.unsaturated is not None:  # these are the scores from before a softmax
        return found - found[:, :1], expected - expected[:, :1]
    return found, expected
