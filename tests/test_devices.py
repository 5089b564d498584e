"""What makes a search fast on a GPU, checked without one."""

from collections import Counter

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from toys import access_to, noise, small_cnn

import pixelaudit as pa
from pixelaudit.attacks.l0.pixel import constants, proposals
from pixelaudit.attacks.l0.pixel.response_map import ResponseMap
from pixelaudit.attacks.lp.pgd import PGD
from pixelaudit.core.outcome import Sample
from pixelaudit.oracle.batch import Streams
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.oracle import run_attack
from pixelaudit.oracle.search import Search, Subject

# Each of these makes the host wait for a GPU.
SYNCS = {
    "__bool__",
    "__int__",
    "__float__",
    "item",
    "tolist",
    "numpy",
    "nonzero",
    "unique_consecutive",
}
ATTACKS = [
    *("rays:queries=30", "rays:norm=l2,queries=30", "square:norm=l2,queries=9"),
    "pixel-labels:pixels=2,queries=450",
    "pixel:give_up=false,queries=200",
    "pixel:give_up=false,queries=200,pixels=3",
    "pixel-grad:give_up=false,queries=200,pixels=3",
    "de:population=8,generations=5",
    "sparse-rs:pixels=2,queries=9",
    "lsa:rounds=2",
    "corners:queries=100",
    "random:queries=100",
    "pgd:steps=5,diversity=0.5",
    "apgd:steps=10",
    "square:queries=9",
    "min-l2:steps=5",
    "cw-linf:steps=2",
]


class CallCounter(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, call, types, args=(), kwargs=None):
        self.calls["syncs" if call.__name__ in SYNCS else "others"] += 1
        return call(*args, **(kwargs or {}))


def searched(attack, copies, mode, lead=30):
    """Runs within `mode` on copies of one image, which so take the same path."""
    net, [image] = small_cnn(), noise(1, 8, 8)
    with torch.no_grad():
        net[-1].bias[0] += lead
    model, access = access_to(net, image, attack, batch_size=2**14, evaluator="auto")
    label = int((logits := model.logits(image[None])[0]).argmax())
    searches = [
        Search(Subject(Sample(i, "", label), image, logits), None, 0) for i in range(copies)
    ]
    with mode:
        run_attack(pa.attacks.parse(attack), access, iter(searches), lambda *news: None)
    return searches


@pytest.mark.parametrize("attack", ATTACKS)
def test_calls_and_syncs_do_not_grow_with_the_images(attack):
    few, many = CallCounter(), CallCounter()
    searched(attack, 8, few)
    searched(attack, 32, many)
    assert many.calls["syncs"] == few.calls["syncs"] > 0
    assert many.calls["others"] <= 1.05 * few.calls["others"]


@pytest.mark.parametrize("attack", [*ATTACKS, "pixel:pixels=min,queries=200", "cw-l2:steps=5"])
def test_no_tensor_is_made_on_the_default_device(attack):
    """Such a tensor would be on the CPU beside a GPU's. Here it has no values, and so fails."""
    usual, elsewhere = (searched(attack, 2, torch.device(d), lead=0) for d in ("cpu", "meta"))
    assert [(s.queries, s.examples) for s in elsewhere] == [(s.queries, s.examples) for s in usual]


def test_the_arithmetic_of_the_searches_stays_on_fake_cuda_tensors():
    with FakeTensorMode():
        images = torch.zeros(3, 8, 8, 3, dtype=torch.uint8, device="cuda")
        rows = torch.arange(3, device="cuda")
        random, responses = Streams(rows), ResponseMap(images, constants.ONE_PIXEL)
        responses.reset(rows, random.uniform(8, 8))
        positions, colours = proposals.grid(images, (2, 2), responses, random)
        responses.record(positions, colours, Criterion(rows).margin(random.normal(4, 10)))
        results = responses.best_untried(4, random.uniform(64) > 0, None)
        for norm in ("linf", "l2"):
            pgd = PGD(norm=norm, steps=2, momentum=1)
            delta = pgd.descend(images.float(), random, torch.neg)
            results += (pgd.threat_model.quantise(delta, images.float()),)
    assert {result.device.type for result in results} == {"cuda"}
