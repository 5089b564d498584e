"""The faults that users of other tools report, for every faint attack."""

import numpy as np
import pytest
import torch
from architectures import Apply
from PIL import Image
from torch import nn
from toys import Linear, audit, boundary_between_levels, constant, flat, noise, small_cnn

import pixelaudit as pa
from pixelaudit.attacks.lp import cascade
from pixelaudit.oracle import twin

BOUNDED = ["fgsm:eps=1/255", "pgd:eps=1/255", "apgd:eps=1/255,steps=8"]
BOUNDED += [text.replace("eps=1/255", "norm=l2,eps=0.1") for text in BOUNDED]
MINIMAL = ["min-l2:steps=30", "cw-l2:searches=3,steps=20", "cw-linf:steps=5"]
GUIDED = [*BOUNDED, *MINIMAL]


def assert_alike(result, expected):
    """Another spelling of a network moves its gradients' last bits, and so a long search's path."""
    assert {o.status for o in expected} == {"fooled", "not_found"}
    assert [o.status for o in result.outcomes] == [o.status for o in expected]
    for found, wanted in zip(result.outcomes, expected, strict=True):
        if found.attack.startswith("fgsm:eps"):
            assert np.array_equal(found.image, wanted.image)
        elif found.attack in MINIMAL:
            norm = "linf" if "linf" in found.attack else "l2"
            assert getattr(found.size, norm) == pytest.approx(getattr(wanted.size, norm), rel=0.03)


@pytest.fixture(scope="module")
def plain():
    return audit(small_cnn(), noise(5), attacks=GUIDED).outcomes


@pytest.mark.parametrize(
    "preprocessing",
    [
        {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
        {"mean": 0.5, "std": 0.5},
        {"mean": (103.939, 116.779, 123.68), "std": 1, "scale": 255, "bgr": True},
    ],
)
def test_preprocessing_does_not_change_outcomes(preprocessing, plain):
    mean, std = (torch.tensor(preprocessing[key]).view(-1, 1, 1) for key in ("mean", "std"))

    def undo(x):
        x = (x * std + mean) / preprocessing.get("scale", 1)
        return x.flip(1) if "bgr" in preprocessing else x

    model = pa.load_model(nn.Sequential(Apply("", undo), small_cnn()), **preprocessing)
    assert_alike(audit(model, noise(5), attacks=GUIDED), plain)


@pytest.mark.parametrize("name", ["fgsm", "pgd", "apgd", "square"])
def test_eps_in_the_wrong_unit_is_refused(name):
    for eps, message in [
        ("8", "did you mean 8/255"),
        ("1", "did you mean 1/255"),
        ("0.001", "less than one grey level"),
        ("8/255/2", "a fraction such as"),
        ("nan", "finite"),
        ("0", "greater than 0"),
    ]:
        with pytest.raises(pa.InputError, match=message):
            pa.attacks.parse(f"{name}:eps={eps}")


def test_other_lengths_in_the_wrong_unit_are_refused():
    with pytest.raises(pa.InputError, match="did you mean 2/255"):
        pa.attacks.PGD(step_size=2)
    with pytest.raises(pa.InputError, match="did you mean 128/255"):
        audit(small_cnn(), noise(1), attacks="pgd:norm=l2,eps=128")


@pytest.mark.parametrize("name", ["fgsm", "pgd", "apgd", "square"])
def test_eps_between_levels_is_shown_and_never_exceeded(name):
    result = audit(small_cnn(), noise(4), attacks=f"{name}:eps=0.03,stop=never,queries=60")
    assert result.to_frame().linf.max() == 7 / 255
    assert "allows 7 levels" in str(result)
    assert list(result.summary().curve("linf")) == [7 / 255]


@pytest.mark.parametrize("attack", [*GUIDED, "square:eps=1/255", "pgd:norm=l2,eps=1/255"])
def test_the_saved_png_fools_a_model_whose_boundary_is_between_grey_levels(attack, tmp_path):
    net, clean = boundary_between_levels()
    [outcome] = audit(net, clean, [0], attack, out=tmp_path).outcomes
    saved = np.array(Image.open(tmp_path / outcome.examples[0].path))
    assert net(torch.from_numpy(saved).permute(2, 0, 1)[None] / 255).argmax() == 1
    change = (saved.astype(int) - clean[0]).ravel()
    threat = pa.attacks.parse(attack).threat_model
    norm, limit = threat.norm, threat.limit
    assert np.linalg.norm(change, 2 if norm == "l2" else np.inf) <= 255 * (limit or 1 / 255)


@pytest.mark.parametrize(
    "transform",
    [lambda z: z - 20, lambda z: z + 20, lambda z: z.log_softmax(1), lambda z: z.softmax(1)],
)
def test_the_form_of_the_output_does_not_change_outcomes(transform, plain):
    net = nn.Sequential(small_cnn(), Apply("", transform))
    assert_alike(audit(net, noise(5), attacks=GUIDED), plain)


@pytest.mark.parametrize(
    "squash",
    [
        lambda z: z.softmax(1),
        lambda z: z.softmax(1).log(),
        lambda z: torch.cat([1 - (p := (z[:, 1:] - z[:, :1]).sigmoid()), p], 1),
        lambda z: (z[:, 1] - z[:, 0]).sigmoid(),
        lambda z: (z[:, :1] - z[:, 1:]).sigmoid().squeeze(1),
    ],
)
def test_saturated_probabilities_do_not_stall_a_search(squash):
    weights = np.zeros((2, 4, 4, 3))
    weights[1] = 2
    net = nn.Sequential(Linear(weights, [96 * 103.5, 0]), Apply("", squash))
    attacks = ["fgsm", "pgd", "apgd", "pgd:norm=l2", *MINIMAL]
    outcomes = audit(net, flat(100, 4, 4), attacks=attacks).outcomes
    assert [outcome.status for outcome in outcomes] == ["fooled"] * len(attacks)
    assert outcomes[-1].size.linf == 4 / 255


def test_batch_size_order_and_shards_do_not_change_an_image_s_result():
    net, images = small_cnn(), noise(4)
    attacks = [*GUIDED, "pgd:momentum=1,diversity=0.5,target=random", "square:queries=30"]

    def results(*shards, **options):
        runs = [audit(net, s, attacks=attacks, **options) for s in shards]
        return {
            (o.attack, o.sample.digest): (
                o.status,
                o.gradients,
                o.image is None or o.image.tobytes(),
            )
            for run in runs
            for o in run.outcomes
        }

    expected = results(images)
    for size in (1, 2):
        assert results(images, batch_size=size) == expected
    assert results(images[::-1]) == expected
    assert results(images[:2], images[2:]) == expected
    assert results(images, seed=1) != expected


@pytest.mark.parametrize("name", ["fgsm", "pgd", "apgd", "square", "min-l2", "cw-l2", "cw-linf"])
def test_targets(name):
    """At grey 100 class 0 wins. A brighter top row gives class 1, and a bottom row class 2."""
    weights = np.zeros((3, 2, 2, 3))
    weights[1, 0] = weights[2, 1] = 1
    net, images = Linear(weights, [0, -601, -620]), flat(100, 2, 2, count=2)
    images[1, 0] = 102
    name += ":steps=20," if name.startswith("cw") else ":"
    result = audit(net, images, [0, 1], [f"{name}target={t}" for t in (2, 0, "all")])
    far, _, skipped, back, every, _ = result.outcomes
    assert (far.target, far.prediction) == (2, 2)
    assert (skipped.status, skipped.gradients) == ("skipped", 0)
    assert (back.target, back.prediction) == (0, 0)
    assert every.reached == (1, 2)


def looking_up(net):
    table = torch.linspace(0, 1, 16)
    return nn.Sequential(Apply("", lambda x: table[(x * 15).long()] + 0 * x), net)


@pytest.mark.parametrize("attack", GUIDED)
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: looking_up(small_cnn()), "gradient is zero"),
        (
            lambda: nn.Sequential(Apply("", lambda x: torch.tensor(x.tolist())), small_cnn()),
            "autograd cannot follow",
        ),
        (lambda: constant, "scores alone"),
    ],
)
def test_a_model_without_gradients_is_refused_with_what_would_work(model, cause, attack, tmp_path):
    with pytest.raises(pa.InputError, match=f"{cause}.*do without: pixel, .*square"):
        audit(model(), noise(2), attacks=attack, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_suite_says_first_why_it_has_no_gradients_and_keeps_every_row(capsys, monkeypatch):
    monkeypatch.setitem(cascade._LABEL_SPOT_QUERIES, True, 40)
    result = audit(looking_up(small_cnn()), noise(2, 6, 6), attacks="standard", progress=True)
    said = capsys.readouterr().err
    assert said.index("searched by its scores alone, because its gradient") < said.index("done")
    assert [attack.access for attack in result.attacks] == ["scores"] * 9
    assert [rate.total for rate in result.summary().accuracy.values()] == [2] * 9


@pytest.mark.parametrize(
    "first",
    [
        lambda x: x + ((x * 15).round() / 15 - x).detach(),
        torch.detach,
        lambda x: 2 * x.detach() - x,
    ],
)
def test_the_better_of_the_model_s_own_gradient_and_the_true_one_is_used(first):
    result = audit(nn.Sequential(Apply("", first), small_cnn()), noise(4), attacks="pgd")
    assert [outcome.status for outcome in result.outcomes] == ["fooled"] * 4


@pytest.mark.parametrize("attack", GUIDED)
def test_a_zero_gradient_on_one_image_is_inconclusive(attack):
    weights = np.zeros((2, 4, 4, 3))
    weights[1] = 1
    net = nn.Sequential(Apply("", lambda x: x.clamp_min(0.3)), Linear(weights, [4810, 0]))
    result = audit(net, np.concatenate([flat(100, 4, 4), flat(9, 4, 4)]), [0, 0], attack)
    assert [outcome.status for outcome in result.outcomes] == ["fooled", "inconclusive"]
    assert {rate.total for rate in result.summary().accuracy.values()} == {1}
    assert "inconclusive on 1 image, where its gradient" in " ".join(result.summary().notes)


@pytest.mark.parametrize("attack", [*GUIDED, "square"])
def test_nan_is_named_first_and_is_not_robustness(attack, capsys):
    weights = np.zeros((2, 4, 4, 3))
    weights[1] = 1
    fragile = Apply("", lambda x: x + 0 * (100.5 / 255 - x).sqrt())
    net = nn.Sequential(fragile, Linear(weights, [4900, 0]))
    [outcome] = audit(net, flat(100, 4, 4), [0], attack, progress=True, allow_chance=True).outcomes
    said = capsys.readouterr().err
    assert said.index("returns NaN") < said.index("done")
    assert outcome.status == "error"
    with pytest.raises(pa.InputError, match="NaN for the first image"):
        audit(net, flat(101, 4, 4), [0], attack)


@pytest.mark.parametrize("draw", [torch.randn_like, lambda x: torch.randn(x.shape[1:])])
def test_a_random_model_is_named_first(draw, capsys):
    net = nn.Sequential(Apply("", lambda x: x + draw(x) / 20), small_cnn())
    result = audit(net, noise(1), attacks=GUIDED, progress=True)
    said = capsys.readouterr().err
    assert said.index("is random") < said.index("done")
    assert "is random" in str(result)


def test_gradients_that_mislead_are_named_first_and_shown_up_by_scores():
    """A fine wave falls at every whole grey level, and is the identity there."""
    wave = Apply("", lambda x: x - (x * 510 * np.pi).sin() / (255 * np.pi))
    net = nn.Sequential(wave, small_cnn())
    result = audit(net, noise(6), attacks=["fgsm:eps=2/255", "square:eps=2/255,queries=300"])
    first, *_, last = result.summary().notes
    assert "point the wrong way" in first
    assert "Within L-inf 2/255, a score-only search beat the gradient attacks" in last
    assert "beat the gradient attacks" in result.report().read_text(encoding="utf-8")


def test_honest_gradients_get_no_finding():
    result = audit(small_cnn(), noise(6), attacks=["apgd", "square:queries=50", "pixel"])
    assert not any("gradient" in note for note in result.summary().notes)


def test_the_module_and_the_global_state_are_left_as_found():
    net = small_cnn().train()
    state = torch.get_rng_state()
    with torch.inference_mode():
        result = audit(net, noise(2), attacks=["pgd:diversity=0.5", "min-l2:steps=20"])
    assert [outcome.status for outcome in result.outcomes] == ["fooled"] * 4
    assert net.training
    assert all(parameter.grad is None for parameter in net.parameters())
    assert torch.get_rng_state().equal(state)


def test_a_model_whose_answer_depends_on_its_batch_is_asked_about_each_image_alone():
    net = nn.Sequential(Apply("", lambda x: x - x.mean(0).mean() + 0.5), small_cnn())
    images = noise(6) // np.arange(1, 7, dtype=np.uint8).reshape(-1, 1, 1, 1)
    model = pa.load_model(net)
    for outcome in audit(model, images, attacks="pgd:stop=never").outcomes:
        assert outcome.label == model.logits(images[outcome.index, None]).argmax()
        assert outcome.image is None or model.logits(outcome.image[None]).argmax() != outcome.label


def test_bfloat16_serves_fixed_budgets_only(monkeypatch):
    monkeypatch.setattr(twin, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(twin, "_HEAVY_ON_CPU", 0)
    net, images = small_cnn(), noise(6)
    rough, exact = (
        audit(net, images, attacks="pgd:eps=2/255", precision=p) for p in ("auto", "float32")
    )
    assert (rough.info.precision, exact.info.precision) == ("bfloat16", "float32")
    assert [o.status for o in rough.outcomes] == [o.status for o in exact.outcomes]
    assert audit(net, images, attacks=MINIMAL[0], precision="auto").info.precision == "float32"
