"""Masking and certificates. The proofs are checked by trying every change that they cover."""

import json
from itertools import combinations, product

import numpy as np
import pytest
import torch
from torch import nn
from toys import Counting, Linear, audit, flat, needs_white_pixels, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.core.lattices import Lattices, blind_views
from pixelaudit.core.rule import Rule
from pixelaudit.defences import MaskDisagreement, Masking
from pixelaudit.engine.plan import Config
from pixelaudit.engine.worker import Worker
from pixelaudit.models import views as views_module
from pixelaudit.models.double_masking import DoubleMasking
from pixelaudit.models.views import Views, views_for
from pixelaudit.oracle.access import Access, AccessOptions

LEVELS = 0, 128, 255
SMALL = "masking:pixels=1,lattices=4"


def certify(*args, **options):
    return pa.certify(*args, **{"progress": False, "allow_chance": True, **options})


def statuses(result, attack=None):
    return [o.status for o in result.outcomes_of(attack or result.attacks[0].text)]


def every_change(image, pixels, levels=LEVELS):
    changed = []
    for places in combinations(range(image.size), pixels):
        for values in product(levels, repeat=pixels):
            changed.append(image.copy())
            changed[-1].flat[list(places)] = values
    return np.stack(changed)


def erratic(shape, seed, bias):
    """Scores that jump about with every value, so only a view that hides a change is spared it."""
    weights = np.random.default_rng(seed).normal(size=(np.prod(shape), 3))
    return lambda images: np.sin(images.reshape(len(images), -1) @ weights) + np.array([bias, 0, 0])


def answers_behind(layout, scores, images):
    """The defence's own two parts, on a whole batch at once."""
    views = views_for(*images.shape[1:3], layout, torch.device("cpu"))(torch.tensor(images).float())
    logits = torch.tensor(scores(views.flatten(0, 1).numpy())).unflatten(0, views.shape[:2])
    return DoubleMasking(layout, Rule())(logits).argmax(1).numpy()


def certificates_and_breaches(shape, defence, bias, seed):
    scores = erratic(shape, seed, bias)
    images = np.random.default_rng(seed).choice(np.uint8(LEVELS), (24, *shape))
    model = pa.defended(pa.load_model(scores, output="logits"), defence)
    given = [o for o in certify(model, images).outcomes if o.status == "certified"]
    breaches = 0
    for outcome in given[:8]:
        changed = every_change(images[outcome.index], defence.pixels)
        breaches += (answers_behind(defence.layout, scores, changed) != outcome.label).sum()
    return len(given), breaches


@pytest.mark.parametrize(
    ("shape", "pixels", "lattices", "bias"),
    [
        ((5, 7, 1), 1, None, 1.85),
        ((4, 4, 1), 1, 3, 1.2),
        ((1, 9, 1), 1, 4, 1.4),
        ((3, 2, 1), 1, None, 1.8),
        ((3, 5, 1), 2, None, 1.6),
        ((3, 3, 1), 2, 5, 1.0),
        ((2, 4, 1), 3, None, 1.8),
    ],
)
def test_no_change_within_the_budget_moves_a_certified_answer(shape, pixels, lattices, bias):
    defence = Masking(pixels=pixels, lattices=lattices)
    certified, breaches = certificates_and_breaches(shape, defence, bias, seed=0)
    assert 0 < certified < 24
    assert breaches == 0


def test_that_search_finds_a_breach_if_the_fill_reads_a_masked_pixel(monkeypatch):
    honest = views_module._fill

    def leaky(mask, members):
        sources, weights = honest(mask, members)
        sources[0] = np.flatnonzero(mask)
        return sources, weights

    monkeypatch.setattr(views_module, "_fill", leaky)
    views_for.cache_clear()
    try:
        assert certificates_and_breaches((4, 4, 1), Masking(lattices=3), 1.2, seed=0)[1] > 0
    finally:
        views_for.cache_clear()


@pytest.mark.parametrize("seed", range(12))
def test_a_view_keeps_what_it_shows_and_ignores_all_that_it_masks(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 14, 2).tolist()
    layout = Masking(pixels=seed % 3 + 1).layout
    one, other = torch.tensor(noise(2, height, width, seed % 2 * 2 + 1, seed)).float()
    masks = torch.tensor(layout.masks()[:, layout.of_positions(height, width)])[..., None]
    masker = Views(height, width, layout)
    seen = masker(one[None])[0]
    assert torch.equal(seen * ~masks, one * ~masks)
    for view in rng.choice(layout.views, 6):
        changed = other.where(masks[view], one)
        assert torch.equal(masker(changed[None])[0, view], seen[view])


def test_the_fill_restores_a_flat_image_and_nearly_restores_a_ramp():
    ramp = torch.arange(12.0).view(1, 1, 12, 1).expand(1, 12, 12, 1) * 10
    masker = Views(12, 12, Masking().layout)
    assert (masker(torch.full_like(ramp, 37)) == 37).all()
    assert (masker(ramp) - ramp)[..., 3:-3, :].abs().max() <= 1


@pytest.mark.parametrize("pixels", [1, 2, 3])
def test_blind_views_decide_whatever_the_other_views_say(pixels):
    layout, generator = Masking(pixels=pixels).layout, torch.Generator().manual_seed(0)
    blind = torch.tensor(blind_views(layout))
    logits = 1e6 * torch.randn(len(blind), layout.views, 3, generator=generator)
    for value in (torch.nan, torch.inf, -torch.inf, 0):
        logits[torch.rand(logits.shape, generator=generator) < 0.05] = value
    logits[torch.arange(len(blind))[:, None], blind] = torch.tensor([0, 0, 0.01])
    assert (DoubleMasking(layout, Rule())(logits).argmax(1) == 2).all()


def test_without_a_unanimous_set_the_whole_image_decides():
    layout = Lattices(3, (2,))
    logits = torch.eye(4)[None, [3, 0, 1, 2]]
    assert DoubleMasking(layout, Rule())(logits).argmax() == 3


def brightest(images):
    """Any value above 200 makes it say 1."""
    peaks = images.max((1, 2, 3)) + images.mean((1, 2, 3)) / 1000
    return np.column_stack([np.full(len(images), 200.5), peaks]) / 7


@pytest.mark.parametrize("kind", ["scores", "labels", "threshold"])
def test_certificates_for_each_kind_of_answer(kind):
    model = {
        "scores": pa.load_model(brightest),
        "labels": pa.load_model(lambda x: brightest(x).argmax(1), output="labels", classes=2),
        "threshold": pa.load_model(lambda x: 0.4 * x.max((1, 2, 3)) / 255, threshold=0.32),
    }[kind]
    images = flat(50, 8, 8, count=4)
    images[1], images[2, 0, 0], images[2, 3, 1] = 230, 255, 255
    result = certify(pa.defended(model, SMALL), images, [0, 1, 1, 1])
    assert statuses(result) == ["certified", "certified", "uncertified", "already_wrong"]
    [rate] = result.summary().certified.values()
    assert (rate.count, rate.total) == (2, 4)
    assert not result.summary().accuracy


@pytest.mark.parametrize("gap", [0, 1e-5])
def test_a_tie_or_a_close_call_is_not_certified(gap):
    model = pa.defended(lambda x: np.tile([3 + gap, 3, -1], (len(x), 1)), SMALL)
    [outcome] = certify(model, flat(9), [0]).outcomes
    assert (outcome.status, outcome.reason) == ("uncertified", pa.StopReason.CLOSE_CALL)


def test_a_view_with_nan_is_not_certified():
    def scores(images):
        return np.where(images[:, 0, 0, :1] == 77, np.nan, brightest(images))

    image = flat(77)
    image[0, 0, 0] = 10
    result = certify(pa.defended(scores, SMALL), image, [0])
    assert statuses(result) == ["uncertified"]


def test_models_that_no_proof_holds_for_are_refused():
    rng, images = np.random.default_rng(0), noise(4)
    for reason, model in {
        "random": lambda x: brightest(x) + rng.normal(size=(len(x), 2)),
        "batch": lambda x: brightest(x) + np.array([0, x.mean() / 10]),
        "rest of the batch": lambda x: brightest(x) + np.array([0, len(x) / 100]),
    }.items():
        with pytest.raises(pa.InputError, match=f"cannot be certified.*{reason}"):
            certify(pa.defended(model, SMALL), images)
    with pytest.raises(pa.InputError, match="the defence masking:pixels=1"):
        certify(small_cnn(), images)
    with pytest.raises(pa.InputError, match="1 pixel and no more"):
        certify(pa.defended(small_cnn(), SMALL), images, pixels=2)
    with pytest.raises(pa.InputError, match="one class"):
        pa.defended(pa.load_model(small_cnn(), top_k=2), "masking")
    with pytest.raises(pa.InputError, match="must be the first"):
        pa.defended(small_cnn(), "median", "masking")
    for text in ("certify:file=png", "certify:target=1", "certify:queries=9"):
        with pytest.raises(pa.InputError, match="takes no"):
            pa.attacks.parse(text)
    for text in ("masking:lattices=2", "masking:pixels=5,lattices=40"):
        with pytest.raises(pa.InputError, match="lattices"):
            pa.defences.parse(text)


def test_a_certificate_costs_no_pass_beyond_the_answer():
    def passes(count):
        counting = Counting(brightest)
        images = noise(count) // np.uint8([1, 2] * (count // 2))[:, None, None, None]
        certify(pa.defended(counting, SMALL), images)
        return counting.seen

    assert passes(140) - passes(40) == 100 * pa.defences.parse(SMALL).layout.views


def test_a_certificate_spares_only_what_it_covers(tmp_path):
    model, image = pa.defended(brightest, SMALL), flat(198, 8, 8)
    attacks = ["corners", "pixel:pixels=4,queries=30", "square:eps=8/255,queries=20"]
    attacks += ["random:queries=5,file=png"]
    result = audit(model, image, [0], attacks, allow_chance=True, out=tmp_path)
    spared, *others, proof = result.outcomes
    assert (spared.status, spared.queries) == ("certified", 0)
    assert all(o.status != "certified" and o.queries for o in others)
    assert others[1].status == "fooled"
    assert (proof.attack, proof.status) == ("certify:pixels=1", "certified")
    assert [str(threat) for threat in result.summary().certified] == ["1 pixel"]
    assert "1 pixel, certified" in str(result)
    assert "certified to get at least" in result.report().read_text(encoding="utf-8")


def test_a_resumed_run_keeps_its_certificates_and_refuses_other_masks(tmp_path):
    images = flat(50, 8, 8, count=2)
    images[1, 0, 0], images[1, 3, 1] = 255, 255
    model = pa.defended(brightest, SMALL)
    first = certify(model, images, [0, 1], out=tmp_path, precision="float32")
    assert first.shortfalls("50%", "certified,pixels=1:50%", "certified,class=0:100%") == []
    assert "certified accuracy within 1 pixel is 1/2" in first.shortfalls("pixels=1:51%")[0]
    assert first.report().exists()
    later = audit(model, images, [0, 1], "corners", out=tmp_path)
    assert statuses(later, "corners:pixels=1") == ["certified", "fooled"]
    with pytest.raises(pa.InputError, match="defences"):
        certify(pa.defended(brightest, "masking:lattices=5"), images, [0, 1], out=tmp_path)
    bare = audit(brightest, images, [0, 1], "corners", allow_chance=True)
    assert "nothing was certified" in bare.shortfalls("certified:1%")[0]
    assert pa.compare(bare, later).rows[-1].change == "1 pixel, certified"
    assert pa.compare(bare, later).rows[-1].value == 0.5


@pytest.mark.parametrize("after", [(), ("bit-depth",)])
def test_searches_see_the_defended_models_own_scores_and_gradients(after):
    images = noise(3)
    model = pa.defended(small_cnn(), SMALL, *after).calibrated(images[0])
    attack = pa.attacks.parse("pixel-grad")
    access = Access(model, images[0], [attack], AccessOptions(precision="float32"))
    with access.evaluating():
        found = access.form_for(attack).value_and_grad(
            torch.tensor(images).float(), lambda logits, _: logits[:, 0]
        )
    assert np.allclose(found.logits, model.logits(images), atol=1e-3)
    stepped = (images + 3 * found.gradient.sign().numpy()).clip(0, 255).astype(np.uint8)
    assert (model.logits(stepped)[:, 0] > model.logits(images)[:, 0]).all()


def test_the_search_finds_what_all_corners_find_behind_masking():
    model, images = pa.defended(small_cnn(), SMALL), noise(10, 6, 6)
    result = audit(model, images, attacks=["corners", "pixel"], allow_chance=True)
    swept, searched = (statuses(result, attack.text) for attack in result.attacks[:2])
    assert "fooled" in swept
    assert all(
        own == "fooled" for own, all_ in zip(searched, swept, strict=True) if all_ == "fooled"
    )
    assert set(searched) <= {"fooled", "not_found", "certified"}


def test_the_detector_flags_every_success_on_the_images_that_it_certifies(tmp_path):
    scores, images = erratic((3, 3, 1), 0, 1.2), noise(12, 3, 3, 1)
    model = pa.load_model(scores, output="logits").calibrated(images[0])
    MaskDisagreement(model=model, lattices=3).save(tmp_path / "detector.json")
    detector = pa.defences.load_detector(tmp_path / "detector.json", model=model)
    certified, successes = images[detector.certifies(images)], 0
    for image in certified:
        changed = every_change(image, 1)
        fooling = changed[scores(changed).argmax(1) != scores(image[None]).argmax()]
        assert detector.flags(fooling).all()
        successes += len(fooling)
    assert 0 < len(certified) < len(images)
    assert successes
    assert not detector.flags(certified).any()


@pytest.mark.parametrize("evaluator", ["cone", "dense"])
def test_trying_every_value_agrees_with_the_model_itself(evaluator):
    net, images = small_cnn(channels=1), noise(4, 5, 4, 1)
    images[::2] //= 4
    result = certify(net, images, evaluator=evaluator)
    expected = []
    for outcome in result.outcomes:
        changed = every_change(images[outcome.index], 1, range(256))
        is_safe = (result.model.logits(changed).argmax(1) == outcome.label).all()
        expected.append("certified" if is_safe else "fooled")
    assert statuses(result) == expected
    assert set(expected) == {"certified", "fooled"}
    assert result.summary().certified == result.summary().accuracy


def test_one_value_of_the_last_pixel_is_found_unless_the_region_leaves_it_out():
    def trapdoor(images):
        return (images[:, -1, -1, 0] == 137).astype(int)

    model, image = pa.load_model(trapdoor, output="labels", classes=2), flat(9, 2, 3, 1)
    [outcome] = certify(model, image, [0]).outcomes
    assert outcome.changes == ((1, 2, (9,), (137,)),)
    assert statuses(certify(model, image, [0], region=(0, 0, 2, 2))) == ["certified"]


@pytest.mark.parametrize("read", ["tolist", "numpy", "unbind"])
def test_a_branch_that_the_graph_lacks_is_not_certified_away(read):
    class Trapdoor(nn.Module):
        def forward(self, x):
            scores = x.mean((2, 3)) * torch.tensor([0.37, 0.11]) + torch.tensor([1.3, 0.1])
            for row, value in enumerate(getattr(x[:, 0, 1, 1].detach(), read)()):
                if 136.5 < value * 255 < 137.5:
                    scores[row, 1] = 9
            return scores

    assert statuses(certify(Trapdoor(), flat(9, 2, 3, 1), [0])) == ["fooled"]


def test_every_value_gives_no_certificate_for_a_close_call_or_a_nan():
    weights = np.zeros((2, 2, 2, 1))
    weights[1] = 1 / 255
    [close] = certify(Linear(weights, [1.0002, 0]), flat(0, 2, 2, 1), [0]).outcomes
    assert (close.status, close.reason) == ("not_found", pa.StopReason.CLOSE_CALL)

    def scores(images):
        return np.where(images[:, 1, 1] == 31, np.nan, brightest(images // 2))

    assert statuses(certify(scores, flat(0, 2, 2, 1), [0])) == ["error"]


def test_defend_has_the_certified_row_and_names_the_best_choice():
    images = flat(0, count=4)
    images[2:] = 255
    run = audit(needs_white_pixels(1), images, [0, 0, 1, 1], "corners", allow_chance=True)
    found = pa.defend(
        run, defences=["bit-depth", SMALL], detectors=["mask-disagreement"], progress=False
    )
    assert [row.certified and row.certified.count for row in found.rows] == [None, None, 4, 4]
    [advice] = found.advice
    assert f"best choice is {SMALL}, which keeps 100.0% where no defence keeps 50.0%" in advice
    assert "Certified" in str(found)


def test_the_detectors_that_defend_tries_take_grey_images():
    detector = pa.defences.FeatureSqueezing(model=pa.load_model(brightest))
    assert detector.score(flat(9, channels=1)) < 1e-6


def test_hardening_on_masked_views_raises_certified_accuracy(tmp_path):
    """One pixel gives the class away, and so does the brightness, which the model ignores."""
    labels = np.arange(200) % 2
    images = noise(200, 6, 6) // 8 + np.uint8(40 + 140 * labels)[:, None, None, None]
    images[:, 2, 2] = np.uint8(255 * (1 - labels))[:, None]
    net = nn.Sequential(nn.Flatten(), nn.Linear(108, 2))
    with torch.no_grad():
        net[1].weight.zero_().view(2, 3, 6, 6)[0, :, 2, 2] = 0.1
        net[1].bias.zero_()
    hardened = pa.harden(
        pa.defended(pa.load_model(net, mean=0.5), SMALL), images, labels, epochs=12,
        out=tmp_path / "new.safetensors", allow_chance=True, progress=False,
    )  # fmt: skip
    before, after = hardened.certified
    assert (before.value, after.value) == (0, 1)
    assert "Certified within 1 pixel" in str(hardened)


def test_the_command_gates_on_certified_accuracy(tmp_path, capsys):
    (tmp_path / "net.py").write_text("from toys import small_cnn")
    np.save(tmp_path / "x.npy", noise(8))
    words = ["certify", f"{tmp_path}/net.py:small_cnn", f"{tmp_path}/x.npy", "--defence", SMALL]
    words += ["--out", f"{tmp_path}/run", "--json", "--fail-under", "certified:100%"]
    assert main(words) == 1
    [row] = json.loads(capsys.readouterr().out)["certified_accuracy"]
    assert (row["pixels"], row["total"]) == (1, 8)


def test_a_masked_model_travels_to_a_worker():
    parcel = pytest.importorskip("pixelaudit.engine.cluster.parcel")
    images = noise(2)
    model = pa.defended(small_cnn(), SMALL).calibrated(images[0])
    config = parcel.unpack(parcel.pack(Config(model, images[0], [pa.attacks.Certify()])), "cpu")
    assert np.array_equal(config.model.logits(images), model.logits(images))
    assert Worker(config).plan.model.is_masked
