"""Faults made by formula, on plain, dark, grey and low-contrast photographs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data, metrics
from toys import audit, flat, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main

PLAIN = np.stack(
    [
        photo[: 64 * step : step, left : left + 64 * step : step]
        for photo in (data.chelsea(), data.coffee(), data.astronaut())
        for step, left in ((4, 0), (3, 200))
    ]
)
PHOTOS = {
    "plain": PLAIN,
    "dark": PLAIN // 5,
    "grey": PLAIN.mean(3, keepdims=True).repeat(3, 3).astype(np.uint8),
    "low-contrast": 108 + PLAIN // 6,
}
SIGNS = np.random.default_rng(0).choice([-1, 1], PLAIN.shape)
SPACES = {
    "pixel": (0, 1),
    "unit": (0, 255),
    "tf": (127.5, 127.5),
    "caffe": (np.array([123.68, 116.779, 103.939]), 1),
    "imagenet": (255 * np.array([0.485, 0.456, 0.406]), 255 * np.array([0.229, 0.224, 0.225])),
}
every_photo = pytest.mark.parametrize("clean", PHOTOS.values(), ids=PHOTOS)


def into(space, levels):
    zero, unit = SPACES[space]
    values = ((levels.astype(float) - zero) / unit).astype(np.float32)
    return values[..., ::-1] if space == "caffe" else values


def saved(levels):
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def codes(*sets, **options):
    return [finding.code for finding in pa.inspect(*sets, **options).findings]


def sound(clean, levels=8):
    return (clean + levels * SIGNS).clip(0, 255)


@every_photo
@pytest.mark.parametrize("space", SPACES)
def test_sound_examples_have_no_findings_in_any_space(clean, space):
    for levels in (1, 16):
        changed = into(space, sound(clean, levels))
        assert codes(into(space, clean), changed, space=space, eps=levels / 255) == []
        assert codes(clean, changed.transpose(0, 3, 1, 2), space=space) == []


@every_photo
def test_other_sound_sets_have_no_findings(clean):
    one_pixel, some_failed = clean.copy(), saved(sound(clean))
    one_pixel[:, 5, 7], some_failed[1:] = (255, 0, 255), clean[1:]
    in_l2 = np.random.default_rng(1).laplace(size=clean.shape)
    in_l2 *= 255 / np.linalg.norm(in_l2.reshape(6, -1), axis=1).reshape(6, 1, 1, 1)
    assert codes(clean, one_pixel, pixels=1) == []
    assert codes(clean, some_failed, eps="8/255") == []
    assert codes(clean, saved(clean + in_l2), eps=1, norm="l2") == []
    assert codes(clean, saved(sound(clean, 0.03 * 255)), eps=0.03) == []
    assert codes(clean[..., :1], saved(sound(clean))[..., :1], eps="8/255") == []
    assert codes(clean / 255, sound(clean) / 255 - 3e-8, eps="8/255") == []


@every_photo
@pytest.mark.parametrize("space", ["caffe", "tf", "imagenet", "pixel"])
def test_clipping_preprocessed_values_to_0_1(clean, space):
    x, eps = into(space, clean), 8 / np.max(SPACES[space][1])
    cut = (x + eps * SIGNS).clip(0, 1)
    faded = x + (cut - x).clip(-eps, eps)
    assert codes(x, faded, space=space, eps="8/255") == ["clip-range"]
    assert "clip-range" in codes(x, cut, space=space)


@every_photo
def test_each_other_fault_is_named(clean):
    x = clean / 255
    loud, faint = (x + 8 * SIGNS).clip(0, 1), (x + 8 / 255**2 * SIGNS).clip(0, 1)
    assert codes(x, loud) == ["noise"]
    assert codes(x, loud, eps="8/255") == ["epsilon-unit", "noise", "over-budget"]
    assert codes(x, faint) == ["lost-on-rounding"]
    assert codes(x, faint, eps="8/255") == ["epsilon-unit", "lost-on-rounding"]
    assert codes(clean, saved(faint * 255), eps="8/255") == ["unchanged"]
    assert codes(clean, saved(sound(clean, 9)), eps="8/255") == ["over-budget"]
    assert codes(clean, saved(sound(clean)), pixels=5) == ["over-budget"]
    assert codes(clean, saved(sound(clean)), eps=0.5, norm="l2") == ["over-budget"]
    assert "blank" in codes(clean, clean * 0 + 117)
    assert "out-of-range" in codes(x, x + 0.5 * SIGNS)
    assert codes(x, np.where(SIGNS > 0, np.nan, x)) == ["out-of-range"]
    has_colour = (clean[..., 0] != clean[..., 2]).any()
    swapped = codes(clean, saved(sound(clean))[..., ::-1], eps="8/255")
    assert swapped == ["channel-order"] * int(has_colour)


def test_eps_in_a_normalised_space_s_own_unit():
    x = into("imagenet", 8 + PLAIN // 2)
    [finding] = pa.inspect(x, x + 8 / 255 * SIGNS, space="imagenet", eps="8/255").findings
    assert (finding.code, finding.evidence) == (
        "epsilon-unit",
        {"ratio": pytest.approx(0.229, 1e-3)},
    )


def test_arrays_in_different_orders_are_not_called_sound():
    assert "unrelated" in codes(PLAIN, np.roll(PLAIN, 3, axis=0))


def test_the_statistics_have_their_known_values():
    clean, changed = flat(100, 2, 2), flat(100, 2, 2)
    clean[0, 0, 0], changed[0, 0, 0], changed[0, 1, 1] = (
        (0, 117, 255),
        (3, 117, 251),
        (100, 88, 100),
    )
    facts = pa.inspect(clean, changed).as_dict()["statistics"]
    assert [facts[name]["mean"] for name in ("l0", "l2", "linf")] == [2, 13, 12]
    assert facts["psnr"]["mean"] == pytest.approx(20 * np.log10(255 / (13 / 12**0.5)))
    assert facts["direction"] == {"down": 2, "same": 9, "up": 1}
    assert facts["direction_by_clean_level"][100] == [1, 8, 0]
    assert facts["perturbed"]["min"] == facts["perturbed"]["mean_gap_to_black"] == [3, 88, 100]
    assert facts["perturbed"]["mean_gap_to_white"] == [155, 138, 4]
    assert [
        facts[side][end]
        for side in ("clean", "perturbed")
        for end in ("black_values", "white_values")
    ] == [1, 1, 0, 0]
    assert facts["perturbed"]["histogram"][1][88] == 1

    caffe = pa.inspect(clean, changed, show_in="caffe").as_dict()["statistics"]
    assert caffe["clean"]["max"] == pytest.approx([-23.68, 0.221, 151.061])
    assert caffe["clean"]["zeros"]["max"] == 1
    assert caffe["largest_linf"] == pytest.approx(255)
    assert caffe["largest_linf_if_clipped_to_0_1"] == pytest.approx(151.061)
    tf = pa.inspect(clean, changed, show_in="-1..1").as_dict()["statistics"]
    assert tf["largest_linf"] == tf["largest_linf_if_clipped_to_0_1"] == 2
    assert tf["linf"]["max"] == pytest.approx(12 / 127.5)


@given(
    st.integers(0, 10**6),
    st.integers(7, 12),
    st.sampled_from([1, 3]),
    st.sampled_from(list(SPACES)),
)
def test_sizes_agree_with_their_definitions(seed, side, channels, space):
    clean, changed = noise(2, side, 9, channels, seed)
    statistics = pa.inspect(clean[None], changed[None], show_in=space).statistics
    change = into(space, changed).astype(float) - into(space, clean)
    assert statistics.l2 == [pytest.approx(np.linalg.norm(change), 1e-4)]
    assert statistics.linf == [pytest.approx(np.abs(change).max(), 1e-4)]
    assert statistics.psnr == [pytest.approx(metrics.peak_signal_noise_ratio(clean, changed))]
    expected = metrics.structural_similarity(clean, changed, channel_axis=2)
    assert statistics.ssim == [pytest.approx(expected, abs=1e-4)]


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side, images, suffix in (("a", PLAIN, "bmp"), ("b", saved(sound(PLAIN)), "PNG")):
        Path(side, "cats").mkdir(parents=True)
        for index, image in enumerate(images):
            Image.fromarray(image).save(f"{side}/cats/{index}.{suffix}")
    Path("b/.DS_Store").touch()
    Path("empty").mkdir()


@pytest.mark.usefixtures("folders")
def test_the_command_prints_findings_and_writes_plots(capsys):
    assert main(["inspect", "a", "b", "--eps", "8/255", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed.pop("findings") == []
    assert printed["statistics"] == pa.inspect(PLAIN, saved(sound(PLAIN))).as_dict()["statistics"]
    assert Image.open(printed["plots"]).size == (1200, 1100)
    np.save("x.npy", into("caffe", PLAIN))
    np.savez("y.npz", into("caffe", PLAIN).clip(0, 1))
    assert main(["inspect", "x.npy", "y.npz", "--space", "caffe", "--out", "plots"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "clip-range: In 6 of 6 images" in text
    assert "Fix: The attack clipped" in text


@pytest.mark.usefixtures("folders")
@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (
            lambda: Path("b/cats/2.PNG").rename("b/9.png"),
            "a b",
            "a has cats/2.bmp; only b has 9.png",
        ),
        (lambda: Path("a/cats/2.jpg").touch(), "a b", "cats/2.bmp, cats/2.jpg"),
        (lambda: Path("b/cats/3.PNG").write_text("x"), "a b", "cats/3.PNG in b is not a readable"),
        (
            lambda: Image.new("RGB", (9, 8)).save("b/cats/1.PNG"),
            "a b",
            "cats/1.bmp in a is 64x64 and cats/1.PNG in b is 8x9",
        ),
        (lambda: None, "a empty", "empty holds no images"),
        (lambda: None, "a nowhere", "nowhere does not exist"),
        (lambda: None, "a", "a is not a run"),
        (lambda: None, "a b --eps 8", "did you mean 8/255"),
        (lambda: None, "a b --space keras", "pixel, unit, caffe"),
        (lambda: np.save("x", PLAIN[:2]), "a x.npy", "a holds 6 images and x.npy holds 2"),
        (lambda: np.save("x", PLAIN[:0]), "a x.npy", "x.npy holds no images"),
        (lambda: np.save("x", [None, 1]), "a x.npy", "cannot read x.npy"),
        (lambda: np.save("x", into("tf", PLAIN)), "a x.npy", "say which it is with --space"),
        (lambda: np.save("x", into("caffe", PLAIN)), "x.npy x.npy --space tf", "not the tf space"),
        (lambda: np.save("x", PLAIN / 255), "x.npy x.npy --space caffe", "not the caffe space"),
    ],
)
def test_sets_that_do_not_pair_up_are_refused_by_name(spoil, arguments, message, capsys):
    spoil()
    assert main(["inspect", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_run_s_own_examples(tmp_path, capsys):
    run = audit(small_cnn(), noise(6), attacks=["pixel", "pgd"], out=tmp_path / "run")
    assert pa.inspect_run(run).findings == []
    assert set(pa.inspect_run(run, "pixel").statistics.pixels) == {1}
    assert main(["inspect", str(run.folder), "-a", "pgd", "--out", str(tmp_path / "plots")]) == 0
    assert "6 pairs" in capsys.readouterr().out


def strokes():
    """Bright bars on black, as in handwritten digits."""
    images = np.zeros((12, 28, 28, 1), np.uint8)
    for index, image in enumerate(images):
        image[4:24, 2 * index : 2 * index + 3] = image[2 * index + 1, 5:20] = 250
    return images


def test_black_backgrounds_neither_hide_faults_nor_make_them():
    x, signs = strokes() / 255, SIGNS.ravel()[: 12 * 28 * 28].reshape(12, 28, 28, 1)
    assert codes(x, (x + 0.3 * signs).clip(0, 1), eps=0.3) == []
    assert "blank" in codes(strokes(), (x + 0.1 * signs).clip(0, 1).astype(np.uint8))
    assert codes(x, np.roll(x, 5, axis=0)) == ["unrelated"]
    tf = 2 * x - 1
    faded = tf + ((tf + 0.06 * signs).clip(0, 1) - tf).clip(-0.06, 0.06)
    assert codes(tf, faded, space="tf", eps=0.03) == ["clip-range"]


def test_floats_of_any_kind():
    x, changed = PLAIN / 255, sound(PLAIN) / 255
    assert codes(x.astype("f2"), changed.astype("f2"), eps="8/255") == []
    assert codes(x, x.astype("f2")) == ["unchanged"]
    own = {"mean": (0.49, 0.48, 0.45), "std": 0.25}
    assert codes(*((a - own["mean"]) / 0.25 for a in (x, changed)), eps="8/255", **own) == []
    one, other = (torch.tensor(a[0], requires_grad=True).permute(2, 0, 1) for a in (x, changed))
    assert codes(one, other.flip(0)) == codes([one], [other.flip(0)]) == ["channel-order"]
    with pytest.raises(pa.InputError, match="one colour image or three grey"):
        codes(one.detach().numpy(), other.detach().numpy())
    with pytest.raises(pa.InputError, match="in the pixel space and the clean images are not"):
        codes(x, changed * 255)


def test_values_that_wrapped_round_were_out_of_range():
    assert codes(PLAIN, (PLAIN + 8 * SIGNS).astype(np.uint8), eps="8/255") == ["out-of-range"]
