"""AutoAttack, and attacks from other libraries, under our confirmation."""

import random
import sys

import numpy as np
import pytest
import torch
from toys import (
    Linear,
    audit,
    boundary_between_levels,
    constant,
    everything,
    flat,
    noise,
    small_cnn,
)

import pixelaudit as pa
from pixelaudit.oracle import twin


@pytest.fixture
def short_searches(monkeypatch):
    """The ensemble with a few steps in each stage, so that a robust image takes no time."""
    import pyautoattack

    class Short(pyautoattack.AutoAttack):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.apgd.n_iter = self.apgd_targeted.n_iter = self.fab.n_iter = 5
            self.square.n_queries = 20

    monkeypatch.setattr(pyautoattack, "AutoAttack", Short)


def brighter_than_100(classes):
    weights = np.zeros((classes, 6, 8, 3))
    weights[1] = 1 / 144
    return Linear(weights, [100.5, 0, *(-np.arange(classes - 2))])


@pytest.mark.parametrize("budget", ["eps=2/255", f"norm=l2,eps={2.2 * 12 / 255}"])
@pytest.mark.parametrize("classes", [2, 3, 4, 12])
def test_the_ensemble_finds_what_is_there_in_silence(
    classes, budget, short_searches, capfd, caplog
):
    images = np.concatenate([flat(level, 6, 8) for level in (99, 98, 100)])
    result = audit(brighter_than_100(classes), images, [0] * 3, f"autoattack:{budget}")
    assert [outcome.status for outcome in result.outcomes] == ["fooled", "not_found", "fooled"]
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


def test_it_repeats_by_seed_and_leaves_everything_as_found(short_searches):
    def states():
        numpy = np.random.get_state()  # noqa: NPY002
        return random.getstate(), numpy[1].tobytes(), numpy[2], torch.get_rng_state().tolist()

    net, attack = small_cnn(), "autoattack:norm=l2,eps=0.2"
    before = states()
    runs = [
        audit(net, noise(5, 10, 10), attacks=attack, seed=s, evaluator="dense") for s in (0, 0, 1)
    ]
    assert states() == before
    assert all(parameter.grad is None for parameter in net.parameters())
    assert everything(runs[0]) == everything(runs[1]) != everything(runs[2])


def test_what_cannot_work_is_refused(monkeypatch):
    with pytest.raises(pa.InputError, match="autoattack needs gradients"):
        audit(constant, noise(1), attacks="autoattack")
    with pytest.raises(pa.InputError, match="untargeted"):
        pa.attacks.parse("autoattack:target=1")
    with pytest.raises(pa.InputError, match="fails on 12x12 images"):
        audit(small_cnn(), noise(1), attacks="autoattack:norm=l2")
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    with pytest.raises(pa.InputError, match=r"pip install '.\[autoattack\]'"):
        audit(small_cnn(), noise(1), attacks="autoattack")


class SignStep:
    """Written as torchattacks writes its attacks."""

    def __init__(self, model, eps=0.3, passes=1):
        self.model, self.eps, self.passes, self.sign = model, eps, passes, 1

    def set_mode_targeted_by_label(self, quiet):
        self.sign = -1

    def __call__(self, images, labels):
        images = images.clone().requires_grad_()
        for _ in range(self.passes):
            torch.nn.functional.cross_entropy(self.model(images), labels).backward()
        return (images + self.sign * self.eps * images.grad.sign()).clamp(0, 1)


@pytest.mark.parametrize("target", [None, 2])
def test_an_external_attack_gives_the_examples_of_our_own(target, monkeypatch, tmp_path):
    theirs = pa.attacks.External(SignStep, eps=2 / 255, target=target, passes=2)
    ours = audit(small_cnn(), noise(6), attacks=pa.attacks.FGSM(eps=2 / 255, target=target))
    monkeypatch.setattr(twin, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(twin, "_HEAVY_ON_CPU", 0)
    for _ in range(2):  # the second resumes
        result = audit(small_cnn(), noise(6), attacks=theirs, precision="auto", out=tmp_path)
    assert result.info.precision == "float32"
    assert str(theirs).endswith("eps=2/255,passes=2")
    assert any(outcome.examples for outcome in ours.outcomes)
    for found, expected in zip(result.outcomes, ours.outcomes, strict=True):
        assert found.status == expected.status
        assert found.image is None or (found.image == expected.image).mean() > 0.99
    assert "SignStep" in result.report().read_text(encoding="utf-8")


@pytest.mark.parametrize(("cut", "status"), [(100.3, "fooled"), (102.2, "not_found")])
def test_only_an_8_bit_image_within_the_budget_is_an_example(cut, status):
    def just_over(model, images, labels):
        return images + (cut + 0.1 - 100) / 255

    net, clean = boundary_between_levels()
    net.bias.data[0] = cut
    [outcome] = audit(net, clean, [0], pa.attacks.External(just_over, eps=2 / 255)).outcomes
    assert outcome.status == status


def test_an_external_attack_that_cannot_work_says_why():
    with pytest.raises(pa.InputError, match=r"does not take these options.*'steps'"):
        pa.attacks.External(SignStep, steps=3)
    with pytest.raises(pa.InputError, match="takes an attack's class"):
        pa.attacks.External(SignStep(small_cnn()))
    with pytest.raises(pa.InputError, match="more than 5 queries"):
        audit(small_cnn(), noise(2), attacks=pa.attacks.External(SignStep, passes=9, queries=5))
    with pytest.raises(pa.InputError, match=r"failed \(TypeError"):
        audit(small_cnn(), noise(2), attacks=pa.attacks.External(SignStep, passes="one"))
