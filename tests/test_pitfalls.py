"""Faults that users of other tools report, each with its right result."""

import copy
import random
import tracemalloc

import numpy as np
import pytest
import torch
from architectures import Apply
from PIL import Image
from torch import nn
from toys import (
    BLACK_BOX,
    Counting,
    Linear,
    audit,
    boundary_between_levels,
    facts,
    flat,
    immovable,
    noise,
    small_cnn,
)

import pixelaudit as pa

ALL = [*BLACK_BOX, "pixel-grad", "pixel:pixels=3,queries=200", "pixel:pixels=min,queries=200"]
SHORT = ["pixel:queries=200", "pixel-grad:queries=100", "pixel:pixels=2,queries=150", "corners"]
SHORT += ["de:population=20,generations=5", "random:queries=100", "sparse-rs:queries=40"]


@pytest.mark.parametrize(
    "preprocessing",
    [
        {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
        {"mean": 0.5, "std": 0.5},
        {"mean": (103.939, 116.779, 123.68), "std": 1, "scale": 255, "bgr": True},
    ],
    ids=["imagenet", "-1..1", "caffe"],
)
def test_preprocessing_does_not_change_outcomes(preprocessing):
    mean, std = (torch.tensor(preprocessing[key]).view(-1, 1, 1) for key in ("mean", "std"))

    def undo(x):
        x = (x * std + mean) / preprocessing.get("scale", 1)
        return x.flip(1) if preprocessing.get("bgr") else x

    wrapped = pa.load_model(nn.Sequential(Apply("undo", undo), small_cnn()), **preprocessing)
    unit = audit(small_cnn(), noise(5), attacks=SHORT)
    assert {o.status for o in unit.outcomes} == {"fooled", "not_found"}
    assert facts(audit(wrapped, noise(5), attacks=SHORT).outcomes) == facts(unit.outcomes)


@pytest.mark.parametrize("attack", ALL)
def test_the_saved_png_fools_a_model_whose_boundary_is_between_grey_levels(attack, tmp_path):
    net, clean = boundary_between_levels()
    [outcome] = audit(net, clean, [0], attack, out=tmp_path).outcomes
    saved = np.array(Image.open(tmp_path / outcome.examples[0].path))
    assert np.array_equal(saved, outcome.image)
    assert net(torch.from_numpy(saved).permute(2, 0, 1)[None] / 255).argmax() == 1
    assert (saved != clean[0]).any(axis=2).sum() <= (
        pa.attacks.parse(attack).threat_model.limit or 1
    )


@pytest.mark.parametrize(
    ("transform", "kind"),
    [
        (lambda z: z - 20, "logits"),
        (lambda z: z + 20, "logits"),
        (lambda z: z.log_softmax(1), "log-probabilities"),
        (lambda z: z.softmax(1), "probabilities"),
        (lambda z: (z, None), "logits"),
        (lambda z: {"logits": z, "features": z * 0}, "logits"),
    ],
)
def test_the_form_of_the_output_does_not_change_outcomes(transform, kind):
    result = audit(nn.Sequential(small_cnn(), Apply("", transform)), noise(5), attacks=SHORT)
    assert result.info.output == kind
    assert facts(result.outcomes) == facts(audit(small_cnn(), noise(5), attacks=SHORT).outcomes)


@pytest.mark.parametrize("single", [lambda z: z, lambda z: z[:, None], torch.sigmoid])
def test_a_single_output_is_two_classes(single):
    one = nn.Sequential(small_cnn(classes=2), Apply("", lambda z: single(z[:, 1] - z[:, 0])))
    expected = audit(small_cnn(classes=2), noise(5), attacks=SHORT)
    assert facts(audit(one, noise(5), attacks=SHORT).outcomes) == facts(expected.outcomes)


def test_a_module_in_training_mode_is_attacked_in_eval_mode_and_left_as_found():
    net = small_cnn().train()
    net[2].eval()
    net[0].weight.grad = torch.ones_like(net[0].weight)
    net[4].weight.requires_grad_(False)
    before = copy.deepcopy(net.state_dict())
    result = audit(net, noise(4), attacks=SHORT)
    assert facts(result.outcomes) == facts(audit(small_cnn(), noise(4), attacks=SHORT).outcomes)
    assert [module.training for module in net] == [module is not net[2] for module in net]
    assert net.training
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert [p.grad is not None for p in net.parameters()] == [
        p is net[0].weight for p in net.parameters()
    ]
    assert net[0].weight.grad.eq(1).all()
    assert [p.requires_grad for p in net.parameters()] == [
        p is not net[4].weight for p in net.parameters()
    ]
    assert net[0].weight.is_contiguous()


def test_global_generators_and_settings_are_left_alone():
    def state():
        numpy_state = np.random.get_state()[1].tolist()  # noqa: NPY002
        return (
            random.getstate(),
            numpy_state,
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    net = small_cnn()
    before = state()
    audit(net, noise(2), attacks=[*SHORT, "pixel:target=random,queries=50"])
    assert state() == before


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("attack", ALL)
def test_the_last_pixel_of_a_5x9_image_is_found(attack, channels):
    weights = np.zeros((2, 5, 9, channels))
    weights[1, 4, 8] = 1 / channels
    model = pa.load_model(Linear(weights, [150, 0]), size=(5, 9), channels=channels)
    attack = attack.replace("population=40", "population=400")
    [outcome] = audit(model, flat(20, 5, 9, channels), [0], attack).outcomes
    assert outcome.image.shape == (5, 9, channels)
    assert (4, 8) in [(change.row, change.column) for change in outcome.changes]


@pytest.mark.parametrize("evaluator", ["cone", "dense"])
def test_batch_size_order_and_shards_do_not_change_an_image_s_result(evaluator):
    net, images = small_cnn(), noise(5)
    attacks = [*SHORT, "pixel:target=random,queries=100"]

    def results(*shards, **options):
        runs = [
            audit(net, shard, attacks=attacks, evaluator=evaluator, **options) for shard in shards
        ]
        return {(o.attack, o.sample.digest): facts([o]) for run in runs for o in run.outcomes}

    expected = results(images)
    for size in (1, 2, 5):
        assert results(images, batch_size=size) == expected
    assert results(images[::-1]) == expected
    # Two runs learn from other images than one, so only their first rounds are the same.
    apart = results(images[:2], images[2:])
    assert all(apart[key] == own for key, own in expected.items() if "pixel:" not in key[0])
    assert all(apart[key][0][0] == own[0][0] for key, own in expected.items())
    assert results(images, seed=1) != expected


def three_classes():
    """On a black image class 0 wins. Nearly any pixel gives class 1; only (3, 3) gives class 2."""
    weights = np.zeros((3, 6, 6, 3))
    weights[1] = 1
    weights[:, 3, 3] = [[0], [0], [1]]
    return Linear(weights, [0, -10, -200])


@pytest.mark.parametrize("attack", [*BLACK_BOX, "pixel-grad"])
def test_a_targeted_attack_succeeds_only_with_its_target(attack):
    aimed = pa.attacks.parse(attack).model_copy(update={"target": 2})
    [outcome] = audit(three_classes(), flat(0), [0], aimed).outcomes
    assert (outcome.status, outcome.target, outcome.prediction) == ("fooled", 2, 2)
    assert outcome.changes[0][:2] == (3, 3)


def test_class_0_is_a_target_and_the_true_class_is_skipped():
    spotted = flat(0)
    spotted[0, 1, 1] = 50
    result = audit(three_classes(), np.concatenate([spotted, flat(0)]), [1, 0], "pixel:target=0")
    fooled, skipped = result.outcomes
    assert (fooled.status, fooled.prediction) == ("fooled", 0)
    assert (skipped.status, skipped.queries) == ("skipped", 0)
    assert result.summary().attacks[0].success.total == 1
    assert "true class is the target" in " ".join(result.summary().notes)


def test_an_image_that_is_already_wrong_is_outside_the_success_rate():
    result = audit(three_classes(), flat(0, count=3), [0, 1, 0])
    assert [o.status for o in result.outcomes] == ["fooled", "already_wrong", "fooled"]
    assert (result.outcomes[1].queries, result.outcomes[1].image) == (0, None)
    summary = result.summary()
    assert (summary.attacks[0].success.count, summary.attacks[0].success.total) == (2, 2)
    assert (summary.clean_accuracy.count, summary.clean_accuracy.total) == (2, 3)


@pytest.mark.parametrize("name", ["pixel", "de", "random", "corners", "lsa", "sparse-rs"])
@pytest.mark.parametrize("queries", [1, 37, 450])
def test_the_budget_is_shown_first_and_never_passed(name, queries, capsys):
    shown = []
    model = Counting(lambda images: shown.append(capsys.readouterr().err) or immovable(images))
    attack = f"{name}:pixels=2,queries={queries}"
    result = audit(model, noise(3), attacks=attack, progress=True, allow_chance=True)
    assert [(o.status, o.queries) for o in result.outcomes] == [("inconclusive", queries)] * 3
    # Beside the queries there are eight images at start-up, and each clean image once.
    assert model.seen == 3 * queries + 8 + 3
    assert f"at most {3 * queries:,} queries" in "".join(shown[:8])
    assert "3/3 done" in capsys.readouterr().err


def test_memory_does_not_grow_with_the_number_of_images():
    def peak(count):
        images = noise(count, 32, 32)
        tracemalloc.start()
        audit(lambda x: x[:, 0, 0] + 0.5 * np.arange(3), images, attacks="random:queries=50")
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    peak(1)
    # The better of two, since Python now and then regrows its own table of interned names.
    assert min(peak(1000)[0], peak(1000)[0]) < 1.2 * peak(200)[0]
