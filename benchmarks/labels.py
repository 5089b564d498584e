"""Black-box attacks beside their peers, by queries. The peers need the peers' environment.

An entry is one of our attacks, or a peer with the same options: `art-hopskipjump:eps=8/255` or
`torchattacks-square:norm=l2,eps=0.5,queries=5000`. Peers are judged on their own floats, which is
kinder to them than 8 bits would be.
"""

import math
from contextlib import suppress

import cases
import numpy as np
import torch

import pixelaudit as pa

WITHIN = (100, 250, 500, 1000, 2500, 5000, 10_000, 20_000)
SLACK = 1 + 1e-5  # for the rounding of a peer's floats


class OneHot(torch.nn.Module):
    """Gives the network's answer, and nothing else."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        logits = self.net(x)
        return torch.zeros_like(logits).scatter(1, logits.argmax(1, keepdim=True), 1)


class SearchOverError(Exception):
    pass


class Referee(torch.nn.Module):
    """Counts a peer's queries about one image, and ends its search as our oracle would."""

    def __init__(self, model, image, label, options):
        super().__init__()
        self.model, self.image, self.label, self.options = model, image, label, options
        self.queries, self.fooled_at = 0, math.inf

    def forward(self, x):
        answers = self.model(x.float())
        order = 2 if self.options.norm == "l2" else math.inf
        is_near = (x - self.image).flatten(1).norm(order, 1) <= self.options.eps * SLACK
        wins = (is_near & (answers.argmax(1) != self.label)).nonzero()
        if len(wins) and self.queries + int(wins[0]) < self.options.queries:
            self.fooled_at = self.queries + int(wins[0]) + 1
        self.queries += len(x)
        if len(wins) or self.queries >= self.options.queries:
            raise SearchOverError
        return answers


def art_hopskipjump(case, options):
    """With ART's defaults, and as many iterations as the queries allow."""
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import PyTorchClassifier

    model = OneHot(cases.Normalised(case.net, **case.preprocessing))
    images = cases.as_floats(case.images)
    classes = model(images[:1]).shape[1]
    fooled_at = []
    for image, label in zip(images, case.labels, strict=True):
        referee = Referee(model, image, label, options)
        classifier = PyTorchClassifier(referee, None, image.shape, classes, clip_values=(0, 1))
        norm = 2 if options.norm == "l2" else "inf"
        attack = HopSkipJump(classifier, norm=norm, max_iter=options.queries, verbose=False)
        with suppress(SearchOverError):
            attack.generate(image[None].numpy())
        fooled_at.append(referee.fooled_at)
    return fooled_at


def torchattacks_square(case, options):
    """It works in batches, so only its success at the end is known."""
    from torchattacks import Square

    model = cases.Normalised(case.net, **case.preprocessing)
    images, labels = cases.as_floats(case.images), torch.from_numpy(case.labels)
    attack = Square(model, options.norm.title(), options.eps, options.queries)
    is_fooled = model(attack(images, labels)).argmax(1) != labels
    return np.where(is_fooled, options.queries, math.inf)


PEERS = {"art-hopskipjump": art_hopskipjump, "torchattacks-square": torchattacks_square}


def ours(case, attack, is_one_hot):
    net = OneHot(case.net) if is_one_hot else case.net
    model = pa.load_model(net, **case.preprocessing)
    result = pa.audit(model, case.images, case.labels, attack, progress=False)
    frame = result.to_frame()
    print(f"{frame.queries.mean():.0f} queries an image; ", end="")
    return frame.queries.where(frame.status == "fooled", math.inf).tolist()


def measure(case, entry, is_one_hot):
    """After how many queries each image was fooled."""
    name, _, options = entry.partition(":")
    if name not in PEERS:
        return ours(case, entry, is_one_hot)
    np.random.seed(0)  # noqa: NPY002 - ART draws from the global generator
    with torch.no_grad():
        return PEERS[name](case, pa.attacks.parse(f"square:{options}"))


if __name__ == "__main__":
    parser = cases.parser(__doc__)
    parser.add_argument("entries", nargs="+")
    parser.add_argument(
        "--one-hot",
        action="store_true",
        help="hide the scores from our attacks too; one that reads only labels just gets slower",
    )
    arguments = parser.parse_args()
    case = cases.load(arguments)
    for entry in arguments.entries:
        print(f"{entry}: ", end="", flush=True)
        fooled_at = np.array(measure(case, entry, arguments.one_hot))
        within = {cap: int((fooled_at <= cap).sum()) for cap in WITHIN}
        print(
            f"fooled {np.isfinite(fooled_at).sum()}/{len(fooled_at)}, within {within}, "
            f"median {np.median(fooled_at):.0f} queries",
            flush=True,
        )
