import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data
from toys import Counting, Linear, audit, flat, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.core.likeness import ruin
from pixelaudit.core.threat import Norms
from pixelaudit.metrics.rates import Rate
from pixelaudit.studies.transfer.answers import noise_like


def brighter_than(level):
    """Class 1 once the mean grey level passes `level`."""
    weights = np.zeros((2, 8, 8, 3))
    weights[1] = 1 / 192
    return Linear(weights, [level, 0])


def transfer(*arguments):
    return pa.transfer(*arguments, progress=False)


@pytest.fixture(scope="module")
def greys():
    """FGSM adds 8 to each, which fools the source on 93 to 99."""
    images = np.concatenate([flat(level, 8, 8) for level in (80, 93, 95, 97, 99, 120)])
    return audit(brighter_than(100), images, [0] * 6, "fgsm")


def test_each_rate_has_its_known_value(greys):
    found = transfer(greys, {"lax": brighter_than(104), "strict": brighter_than(96)})
    lax, strict = found.pairs
    assert (lax.transfer, lax.wrong_when_clean, lax.noise) == (Rate(2, 4), Rate(0, 4), Rate(0, 4))
    assert (strict.transfer, strict.wrong_when_clean) == (Rate(4, 4), Rate(2, 4))
    assert (strict.transfer_if_right, strict.noise_if_right) == (Rate(2, 2), Rate(0, 2))
    assert (lax.mean_pixels, lax.mean_linf) == (64, 8 / 255)
    assert lax.mean_l2 == pytest.approx(192**0.5 * 8 / 255)
    # On flat images, SSIM is its term for brightness.
    levels = np.array([93, 95, 97, 99])
    expected = 1 - 64 / (levels**2 + (levels + 8) ** 2 + 2.55**2)
    assert lax.mean_ssim == pytest.approx(expected.mean(), abs=1e-3)
    assert found.matrix().to_dict("list") == {"lax": [0.5], "strict": [1.0]}
    assert "50.0% (7 to 93)" in str(found)


def test_without_examples_the_rate_is_a_dash():
    run = audit(brighter_than(100), flat(10, 8, 8), [0], "fgsm")
    found = transfer(run, brighter_than(5))
    assert found.as_dict()["pairs"][0]["transfer"]["rate"] is None
    assert "fgsm:eps=8/255 0 - - - - -" in " ".join(str(found).split())


def test_a_target_resizes_the_same_8_bit_image_for_itself(greys):
    seen = Counting(lambda images: np.stack([104 + 0 * images[:, 0, 0, 0], images[:, 0, 0, 0]], 1))
    [pair] = transfer(greys, pa.load_model(seen, size=(4, 6), channels=1)).pairs
    assert {(batch.shape[1:], batch.dtype.name) for batch in seen.batches} == {((4, 6, 1), "uint8")}
    assert pair.transfer == Rate(2, 4)
    [pair] = transfer(greys, pa.load_model(brighter_than(4), mean=100 / 255)).pairs
    assert pair.transfer == Rate(2, 4)


def test_other_classes_are_refused(greys):
    with pytest.raises(pa.InputError, match="different classes: 4 against 2"):
        transfer(greys, small_cnn())
    run = audit(
        pa.load_model(brighter_than(9), classes=["dark", "Light"]), flat(5, 8, 8), [0], "fgsm"
    )
    assert transfer(run, pa.load_model(brighter_than(9), classes=["Dark", "light"])).pairs
    with pytest.raises(pa.InputError, match="class 0 is 'light' against 'dark'"):
        transfer(run, pa.load_model(brighter_than(9), classes=["light", "dark"]))


def test_noise_is_not_reported_as_a_transferable_attack():
    images = np.stack([data.chelsea()[y : y + 12, 200:212] for y in range(0, 240, 20)])
    run = audit(small_cnn(), images, attacks="fgsm:eps=2/255,200/255,stop=never")
    faint, loud = transfer(run, small_cnn(seed=1)).pairs
    assert faint.unnatural.count == 0
    assert loud.unnatural.count == loud.transfer.total > 0
    assert loud.transfer_if_natural == Rate(0, 0)


@pytest.mark.parametrize("contrast", [1, 0.3, 0.12, 0])
@pytest.mark.parametrize("photo", [data.chelsea, data.coffee])
def test_a_photograph_stays_natural_under_a_sound_attack(photo, contrast):
    clean = (photo()[::3, ::3] * contrast).astype(np.uint8)
    signs = np.random.default_rng(0).choice([-1, 1], clean.shape)
    assert ruin(clean, (clean + 16 * signs).clip(0, 255)) is None
    assert ruin(clean, (clean + 255 * signs).clip(0, 255)) == "noise"
    assert ruin(clean, clean * 0 + 117) == ("blank" if contrast > 0.1 else None)


@given(st.integers(0, 10**6), st.booleans())
def test_the_control_has_the_example_s_size(seed, is_sparse):
    rng, [clean] = np.random.default_rng(seed), noise(1, seed=seed)
    image = (clean + rng.integers(-9, 10, clean.shape)).clip(0, 255).astype(np.uint8)
    if is_sparse:
        image = np.where(rng.random((12, 12, 1)) < 0.03, np.uint8([255, 0, 255]), clean)
    size = Norms.between(clean, image)
    noisy = noise_like(pa.Example(1, 1, size, image, clean), is_sparse, rng)
    assert Norms.between(clean, noisy)[: 1 if is_sparse else 3] == size[: 1 if is_sparse else 3]
    assert is_sparse or (noisy != image).mean() > 0.8


def test_one_pixel_and_targeted_examples():
    net = small_cnn()
    run = audit(net, noise(10), attacks=["pixel", "pgd:target=all"])
    pixel, targeted = transfer(run, net).pairs
    assert pixel.transfer.count == pixel.transfer.total > pixel.noise.count
    assert (pixel.mean_pixels, pixel.hits_target_class.total) == (1, 0)
    assert targeted.hits_target_class == Rate(10, 10)


def test_the_command_gives_the_matrix_and_keeps_it_for_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(
        "import pixelaudit as pa\nfrom toys import small_cnn as a\n"
        "def b(): return pa.load_model(a(seed=1), mean=0.01)"
    )
    for name in "ab":
        audit(f"m.py:{name}", noise(6), attacks="pgd", out=name)
    assert main(["transfer", "a", "m.py:b", "--mean", "0.5"]) == 2
    assert main(["transfer", "a", "m.py:b"]) == 0
    assert "with pgd:eps=8/255,stop=never: at most" in capsys.readouterr().err
    assert main(["transfer", "a", "b", "m.py:a", "m.py:b", "--std", "1", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == transfer(["a", "b"], ["m.py:a", "m.py:b"]).as_dict()
    assert [(p["source"][-1], p["target"][-1]) for p in printed["pairs"]] == [
        ("a", "a"), ("a", "b"), ("b", "a"), ("b", "b"),
    ]  # fmt: skip
    page = (tmp_path / "a" / "report.html").read_text(encoding="utf-8")
    assert page.count("<h3>Transfer from m.py:a to") == 2
    assert len(json.loads((tmp_path / "a" / "transfer.json").read_text())) == 2


def test_models_of_one_name_are_kept_apart_and_one_model_is_kept_once():
    run = audit(brighter_than(100), flat(99, 8, 8), [0], "fgsm")
    for level in (104, 110, 104):
        transfer(run, brighter_than(level))
    kept = json.loads((run.folder / "transfer.json").read_text())
    assert [pair["transfer"]["count"] for pair in kept] == [0, 1]
    assert len({pair["target"] for pair in kept}) == 2
