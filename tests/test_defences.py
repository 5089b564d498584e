import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.stats import mannwhitneyu
from skimage import data
from toys import (
    Linear,
    access_to,
    audit,
    constant,
    flat,
    needs_white_pixels,
    noise,
    probes,
    rendered,
    score,
    small_cnn,
)

import pixelaudit as pa
from pixelaudit import defences
from pixelaudit.cli.main import main
from pixelaudit.defences.detectors import threshold_for
from pixelaudit.defences.isolation import isolation
from pixelaudit.metrics.rates import Rate
from pixelaudit.oracle.criterion import Criterion
from pixelaudit.oracle.disguise import Disguise
from pixelaudit.oracle.filtered import FilteredScorer
from pixelaudit.oracle.forms import Form
from pixelaudit.oracle.scorers import DenseScorer
from pixelaudit.studies.defend.evaluation import roc_auc

PHOTO = data.chelsea()[100:164, 150:214]

FILTERS = [name for name in defences.DEFENCES if name != "masking"]


def spotted(colour=(255, 100, 0)):
    image = flat(100)
    image[0, 2, 3] = colour
    return image


def test_each_filter_has_its_known_result():
    ramp = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)
    assert np.unique(defences.BitDepth(bits=2)(ramp)).tolist() == [0, 85, 170, 255]
    assert np.array_equal(defences.Median()(spotted()), flat(100))
    centre = 1 / sum(np.exp(-(k**2) / 2) for k in range(-4, 5)) ** 2
    blurred = defences.Gaussian(sigma=1)(spotted())[0, 2, 3]
    assert blurred.tolist() == [round(100 + 155 * centre), 100, round(100 - 100 * centre)]
    errors = [np.abs(defences.Jpeg(quality=q)(PHOTO[None]) - 1.0 * PHOTO).mean() for q in (95, 20)]
    assert 0 < errors[0] < 3 < errors[1] < 10
    assert np.array_equal(defences.Repair()(spotted()), flat(100))
    assert np.array_equal(
        defences.Repair(above=5)(spotted((103, 104, 100))), spotted((103, 104, 100))
    )


@given(st.sampled_from(FILTERS), *[st.integers(1, 9)] * 2, st.sampled_from([1, 3]))
def test_a_filter_keeps_the_shape_and_treats_each_image_alone(name, height, width, channels):
    images, defence = noise(3, height, width, channels), defences.parse(name)
    together = defence(images)
    assert (together.shape, together.dtype) == (images.shape, np.uint8)
    assert np.array_equal(together[1], defence(images[1:2])[0])
    assert defences.parse(str(defence)) == defence


@given(st.integers(0, 10**6), st.integers(2, 7), st.sampled_from([1, 3]), st.floats(0, 200))
def test_isolation_and_hiding_from_it(seed, side, channels, limit):
    [image] = noise(1, side, 5, channels, seed) // 3
    ring = np.ones((3, 3, 1), bool)
    ring[1, 1] = False
    low, high = (
        extreme(image, footprint=ring, mode="mirror")
        for extreme in (ndimage.minimum_filter, ndimage.maximum_filter)
    )
    expected = np.linalg.norm(1.0 * image - image.clip(low, high), axis=2)
    np.testing.assert_allclose(isolation(image)[0], expected, rtol=1e-6)
    edits = probes(image, 8, seed=seed)
    colours = Disguise(edits.bases, limit).colours(edits.positions[None], edits.colours[None])[0]
    levels = isolation(rendered(edits._replace(colours=colours)))[0].reshape(8, -1)
    is_changed = (edits.bases.flatten(1, 2)[0, edits.positions] != colours).any(2).numpy()
    assert (
        np.take_along_axis(levels, edits.positions.numpy(), 1) * is_changed
    ).max() <= limit + 1e-4


@pytest.mark.parametrize("name", [*FILTERS, "repair:above=150"])
def test_the_fast_scores_are_those_of_the_defended_model(name):
    [image] = noise(1, 16, 16) // 2
    model, access = access_to(pa.defended(small_cnn(), name), image, evaluator="cone")
    pairs = probes(image, 4, pixels=2)
    for edits in (probes(image, 30), probes(image, 30, {20: (255, 0, 9)}), pairs):
        expected = pa.load_model(small_cnn()).logits(defences.parse(name)(rendered(edits)))
        np.testing.assert_allclose(score(model, access, edits)[0], expected, atol=1e-3)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("attack", ["pgd:eps=16/255", "min-l2:steps=20", "square:eps=16/255"])
def test_a_defended_model_is_attacked_through_its_filter(name, attack):
    weights = np.zeros((2, 8, 8, 3))
    weights[1] = 1 / 192
    net = Linear(weights, [109.5, 0])
    [outcome] = audit(pa.defended(net, name), flat(100, 8, 8), [0], attack).outcomes
    assert defences.parse(name)(outcome.image[None]).mean() >= 109.5


def test_a_search_behind_repair_also_tries_pixels_that_it_leaves_alone():
    weights = np.zeros((2, 6, 6, 3))
    weights[1, 2, 2, 0] = 1
    model = pa.defended(Linear(weights, [120, 0]), "repair:above=30")
    bright, dim = audit(model, flat(100), [0], "corners").outcomes
    assert (bright.status, dim.attack) == ("not_found", "corners:pixels=1,hide_below=30.0")
    assert dim.changes[0][:2] == (2, 2)


def test_filters_apply_in_turn():
    inner = pa.defended(lambda images: images[:, 2, 3].astype(float), "bit-depth:bits=1")
    assert inner.logits(spotted()).tolist() == [[255, 0, 0]]
    assert pa.defended(inner, "median").logits(spotted()).tolist() == [[0, 0, 0]]


def test_the_paper_s_detectors_flag_broken_attacks_and_not_sound_ones():
    clean = np.stack([data.astronaut()[::4, ::4], data.coffee()[:384:3, :384:3]])
    signs = np.random.default_rng(0).choice([-8, 8], clean.shape)
    sound = (clean + signs).clip(0, 255)
    towards_mean = clean + (np.array([124, 117, 104]) - clean).clip(-8, 8)
    half_cut = sound.clip(128, 255)
    towards_upper_half = clean + (half_cut - clean).clip(-8, 8)
    for detector, broken in (
        (defences.RangeGap.from_paper(), towards_mean),
        (defences.MidpointShift.from_paper(), towards_upper_half),
        (defences.ZeroCount.from_paper(), half_cut),
    ):
        assert detector.flags(broken).all()
        assert not detector.flags([*clean, *sound]).any()


def test_each_detector_has_its_known_score():
    image = spotted((240, 100, 7))
    assert defences.RangeGap().score(image) == [7]
    assert defences.MidpointShift().score(image) == [170 - 127.5]
    assert defences.ZeroCount(space="pixel").score(spotted()) == [1 / 108]
    assert defences.IsolatedPixel().score(spotted((130, 60, 100))) == [50]
    one, two = (pa.load_model(needs_white_pixels(count)) for count in (1, 2))
    white = flat(0, count=2)
    white[1, 2, 2] = 255
    disagreement = defences.Disagreement.from_paper(one, two)
    assert disagreement.score(white) == pytest.approx([-1.5, 0.5])
    assert disagreement.flags(white).tolist() == [False, True]
    # The 2x2 median removes the white pixel, so the logits go from (0.5, 1) to (0.5, 0).
    moved = 2 * (1 / (1 + np.exp(-0.5)) - 1 / (1 + np.exp(0.5)))
    assert defences.FeatureSqueezing(model=one).score(white) == pytest.approx([0, moved])


@pytest.mark.parametrize("count", [19, 30, 200])
def test_a_fitted_threshold_keeps_its_false_positive_rate_on_new_images(count):
    draws = np.random.default_rng(0).random((3000, count))
    rate = np.mean([1 - threshold_for(scores, 0.05) for scores in draws])
    assert rate == pytest.approx(int(0.05 * (count + 1)) / (count + 1), abs=0.003)


def test_a_threshold_is_saved_and_used_again(tmp_path):
    clean, model = noise(20) // 8, pa.load_model(small_cnn())
    for detector, models in (
        (defences.IsolatedPixel(), {}),
        (defences.ZeroCount(space="caffe"), {}),
        (defences.FeatureSqueezing(model=model), {"model": model}),
    ):
        with pytest.raises(pa.InputError, match="fit it"):
            detector.flags(clean)
        fitted = detector.fit(iter(clean), 0.1)
        fitted.save(tmp_path / "detector.json")
        assert defences.load_detector(tmp_path / "detector.json", **models) == fitted
        assert fitted.flags(clean).sum() <= 2
    with pytest.raises(pa.InputError, match=r"cannot load a detector.*model"):
        defences.load_detector(tmp_path / "detector.json")
    with pytest.raises(pa.InputError, match="needs 99 clean images"):
        defences.RangeGap().fit(clean, 0.01)
    with pytest.raises(pa.InputError, match=r"within 0\.\.1"):
        defences.RangeGap().score(clean / 255)


@given(*[st.lists(st.integers(0, 9), min_size=1, max_size=20)] * 2)
def test_auc_is_the_mann_whitney_statistic(clean, examples):
    expected = mannwhitneyu(examples, clean).statistic / len(clean) / len(examples)
    assert roc_auc(np.array(clean), np.array(examples)) == pytest.approx(expected)


def speckled(count=40):
    """Dark images, of which the last four have a white pixel that their label needs."""
    images = noise(count, 6, 6) // 128
    images[-4:, 3, 3] = 255
    return images, [0] * (count - 4) + [1] * 4


def test_defend_has_its_known_figures():
    run = audit(needs_white_pixels(1), *speckled(), "corners")
    found = pa.defend(
        run, defences=["repair", "bit-depth"], detectors="isolated-pixel", false_positive_rate=0.25,
        progress=False,
    )  # fmt: skip
    none, repair, bits, detector = found.rows
    assert (none.fresh_success, none.clean_accuracy) == (Rate(40, 40), Rate(40, 40))
    assert (repair.fresh_success, repair.fresh_accuracy) == (Rate(0, 36), Rate(36, 40))
    assert (repair.accuracy_lost, repair.undone) == (pytest.approx(0.1), Rate(36, 40))
    assert (bits.fresh_success, bits.undone, bits.accuracy_lost) == (Rate(40, 40), Rate(0, 40), 0)
    assert detector.detected.count >= 36
    assert 4 <= detector.false_positives.count <= 10
    assert detector.fresh_success.count == 0
    assert detector.auc > 0.85
    assert found.detectors["isolated-pixel"].flags(spotted()).all()
    assert list(found.to_frame().fresh_success) == [1, 0, 1, 0]
    assert "Defences against corners" in run.report().read_text(encoding="utf-8")


def test_too_few_images_give_no_thresholds_and_the_suite_is_thinned():
    run = audit(
        small_cnn(), noise(3), attacks=["pgd:eps=1/255,4/255", "random:pixels=2,1,queries=9"]
    )
    found = pa.defend(run, defences=[], other=small_cnn(seed=1), progress=False)
    assert {row.attack for row in found.rows} == {"pgd:eps=4/255", "random:pixels=1,queries=9"}
    assert [row.name for row in found.rows[:8]] == ["no defence", *defences.DETECTORS]
    assert {row.name for row in found.rows if row.detected} == {"mask-disagreement"}  # unfitted
    assert "need 38 different clean images" in str(found)


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text("from toys import small_cnn as a\ndef b(): return a(seed=1)")
    np.savez("x.npz", noise(6))
    command = "run m.py:a x.npz -a fgsm --mean 0.01 --defence gaussian:sigma=0.3 --out run"
    assert main(command.split()) == 0
    assert "m.py:a behind gaussian:sigma=0.3" in capsys.readouterr().out
    monkeypatch.chdir("run")
    assert main(["defend", ".", "--defence", "median", "--json"]) == 0
    none, median = json.loads(capsys.readouterr().out)["rows"]
    assert none["fresh_success"] == pa.open_run(".").summary().attacks[0].success.as_dict()
    assert median["name"] == "median:size=3"
    for arguments, message in (
        ("--model ../m.py:b", "not the model of this run"),
        ("--mean 0.5", "go with --model"),
        ("--defence blur", "the defences are bit-depth"),
        ("--detector disagreement", "--other"),
        ("--false-positive-rate 5", "between 0 and 1"),
    ):
        assert main(["defend", ".", *arguments.split()]) == 2
        assert message in capsys.readouterr().err


def test_a_run_cannot_bring_its_own_code(tmp_path):
    (tmp_path / "m.py").write_text("from toys import small_cnn as a")
    audit(f"{tmp_path}/m.py:a", noise(2), attacks="fgsm", out=tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path, dirs_exist_ok=True)
    with pytest.raises(pa.InputError, match="could have come with the run"):
        pa.defend(tmp_path)


def test_a_run_in_format_1_is_defended_once_it_has_its_model_and_images(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "run")
    with pytest.raises(pa.InputError, match="model="):
        pa.defend(run)
    with pytest.raises(pa.InputError, match="data="):
        pa.defend(run, needs_white_pixels(3))
    options = {"defences": "median", "detectors": [], "attacks": "corners", "progress": False}
    _, median = pa.defend(run, needs_white_pixels(3), flat(0), **options).rows
    assert median.undone.total == 1


def test_a_filter_refuses_what_is_not_a_batch_of_8_bit_images():
    for images in (PHOTO, PHOTO[None] / 255):
        with pytest.raises(pa.InputError, match="takes uint8 images"):
            defences.Median()(images)


def test_later_calls_add_to_the_stored_table_and_can_use_its_thresholds():
    net = needs_white_pixels(1)
    run = audit(pa.defended(net, "bit-depth"), *speckled(), "random:queries=3")
    options = {"attacks": "random", "limit": 2, "progress": False}
    pa.defend(run, net, defences="median", detectors="range-gap", **options)
    saved = str(run.folder / "detector-range-gap.json")
    pa.defend(
        run, defences=[], detectors=[saved, "midpoint-shift"], paper_thresholds=True, **options
    )
    rows = json.loads((run.folder / "defences.json").read_text())["rows"]
    assert [row["name"] for row in rows] == [
        "only bit-depth:bits=5", "median:size=3", "range-gap", "range-gap above 0",
        "midpoint-shift above 3.99",
    ]  # fmt: skip
    assert {row["attack"] for row in rows} == {"random:pixels=1,queries=3"}


def test_a_target_named_in_the_run_and_labels_from_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("m.py").write_text("from toys import small_cnn as a")
    np.save("x.npy", noise(4))
    command = "run m.py:a x.npy -a fgsm:target=bee --classes ant,bee,cat,dog --out run"
    assert main(command.split()) == 0
    np.save("y.npy", [(outcome.label + 1) % 4 for outcome in pa.open_run("run").outcomes])
    capsys.readouterr()
    command = "defend run --defence median --data x.npy --labels y.npy --json"
    assert main(command.split()) == 0
    none, _ = json.loads(capsys.readouterr().out)["rows"]
    assert (none["attack"], none["clean_accuracy"]["count"]) == ("fgsm:eps=8/255,target=bee", 0)


@given(
    st.lists(st.sampled_from([*FILTERS, "median:size=4"]), min_size=1, max_size=2),
    st.sampled_from([(150, 163, 3), (161, 176, 1), (40, 600, 3)]),
    st.integers(0, 99),
)
def test_filtering_a_window_gives_the_whole_filtered_image(names, shape, seed):
    [image] = noise(1, *shape, seed=seed)
    chain = pa.defended(constant, *names).defence

    def as_numbers(images):
        return images.reshape(len(images), -1)

    scorer = FilteredScorer(DenseScorer(Form(as_numbers, 8, is_users=False)), chain)
    edits = probes(image, 6, {300: (255,) * shape[2]}, seed)
    found = scorer.score(edits, Criterion(edits.slots[:1]))
    assert np.array_equal(found, as_numbers(chain(rendered(edits))))
