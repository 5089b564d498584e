"""`resize` and `interpolation` give the network what the user's own transforms would."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms
from torchvision.transforms import InterpolationMode
from toys import audit, noise, small_cnn

import pixelaudit as pa
from pixelaudit.core.framing import Framing
from pixelaudit.core.resize import frame
from pixelaudit.core.upload import Upload
from pixelaudit.defences.filters import Chain
from pixelaudit.oracle.files.resizing import Resizing, along_both
from pixelaudit.oracle.files.route import Route
from pixelaudit.report.repeat import repeating

KERNELS = st.sampled_from(["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"])
SIDES = st.integers(3, 70)


def brightness(images):
    return np.stack([images.mean((1, 2, 3)), np.full(len(images), 128.0)], 1)


def by_torchvision(photo, resize, size, kernel):
    steps = [transforms.Resize(resize, InterpolationMode(kernel)), transforms.CenterCrop(size)]
    return np.array(transforms.Compose(steps)(Image.fromarray(photo)))


@given(
    SIDES, SIDES, st.integers(4, 20), st.integers(4, 20), st.integers(0, 9), KERNELS, st.booleans()
)
def test_it_matches_torchvision_to_the_bit(height, width, rows, columns, spare, kernel, is_pair):
    [photo], size = noise(1, height, width), (rows, columns)
    resize = (rows + spare, columns + 2 * spare) if is_pair else max(size) + spare
    model = pa.load_model(brightness, size=size, resize=resize, interpolation=kernel)
    assert np.array_equal(frame(photo, model.framing), by_torchvision(photo, resize, size, kernel))


def test_a_photo_of_the_crops_size_is_resized_like_any_other():
    model, photos = pa.load_model(small_cnn(), size=12, resize=16), noise(6)
    result = audit(model, photos, attacks="pgd:eps=64/255")
    for outcome, photo in zip(result.outcomes, photos, strict=True):
        assert np.array_equal(outcome.examples[0].clean, by_torchvision(photo, 16, 12, "bilinear"))
    assert "shorter side of 16 (bilinear)" in result.info.geometry


def test_prepared_images_are_not_resized_twice():
    model, data = pa.prepare(pa.load_model(small_cnn(), size=12, resize=16), noise(6, 20, 30))
    [outcome, *_] = audit(model, data, attacks="pgd").outcomes
    assert np.array_equal(outcome.examples[0].clean, data.read(0))


@given(SIDES, SIDES, st.sampled_from([1.0, 0.875]))
def test_a_border_is_pillows_own(height, width, fraction):
    [photo], side = noise(1, height, width), int(28 / fraction)
    padded = ImageOps.pad(Image.fromarray(photo), (side, side), Image.BILINEAR, color="grey")
    expected = np.array(transforms.CenterCrop(28)(padded))
    assert np.array_equal(
        frame(photo, Framing((28, 28), 3, "border", fraction).for_files), expected
    )


@given(
    SIDES, SIDES, KERNELS, st.sampled_from(["squash", "center", "border"]), st.sampled_from([1, 3])
)
def test_the_gradient_is_the_transpose_of_the_real_resizing(height, width, kernel, mode, channels):
    stage = Resizing(Framing((9, 11), channels, mode, 0.8, kernel), noise(1, height, width)[0])
    grey, change = np.full((1, height, width, 3), 128, np.uint8), noise(1, height, width) // 4
    moved = stage(grey + change).astype(float) - stage(grey)
    for place in (0, 4, 8):  # the gradient of one value foretells it, but for rounding
        slopes = np.zeros((1, 9, 11, channels), np.float32)
        slopes[0, place, place + 1, 0] = 1
        foretold = (stage.backward(slopes) * change).sum()
        assert foretold == pytest.approx((slopes * moved).sum(), abs=1.6)


@settings(max_examples=15)
@given(st.integers(5, 300), st.integers(5, 300), st.sampled_from(["pgd", "square", "pixel"]))
def test_the_routes_short_cut_gives_the_gradient_of_its_stages(height, width, attack):
    [photo], framing = noise(1, height, width), Framing((9, 11), 3, resize=12)
    route = Route(photo, Upload("png"), framing, pa.attacks.parse(attack), None)
    slopes = noise(2, 9, 11).astype(np.float32)
    expected = Chain([route.cells, Resizing(framing, photo)]).backward(slopes)
    np.testing.assert_allclose(route.backward(slopes), expected, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize("shape", [(701, 233), (50, 61)])
def test_a_librarys_own_resizing_is_learnt(kernel, shape):
    def resizer(image):
        return by_torchvision(np.array(image), 73, 64, kernel)

    photos = noise(1, *shape) // 2 + 64
    stage = Resizing(Framing((64, 64), 3, resizer=resizer), photos[0])
    assert np.abs(along_both(*stage.weights, photos) - stage(photos)).max() <= 1.5


def test_a_resizing_that_cannot_be_followed_is_an_error_and_not_robustness():
    def mirrored(image):
        return np.array(ImageOps.mirror(image).resize((12, 12)))

    model = pa.load_model(small_cnn())
    model = pa.Model(model.backend, "mirror", Framing((12, 12), 3, resizer=mirrored))
    result = audit(model, noise(6, 24, 30), attacks="pgd:file=png", allow_chance=True)
    assert {outcome.status for outcome in result.outcomes} == {"error"}
    assert "state its geometry" in result.outcomes[0].reason


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"resize": 16}, "give the crop's size"),
        ({"resize": 8, "size": 12}, "smaller than the 12x12 crop"),
        ({"resize": "big", "size": 12}, "resize must be"),
        ({"interpolation": "cubic"}, "one of bilinear, bicubic"),
    ],
)
def test_bad_geometry_is_refused(options, words):
    with pytest.raises(pa.InputError, match=words):
        pa.load_model(brightness, **options)


def test_the_geometry_is_stored_and_a_resume_must_match_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", noise(6, 20, 30))
    (tmp_path / "net.py").write_text("from toys import small_cnn")

    def run(**options):
        model = pa.load_model("net.py:small_cnn", size=12, **options)
        return audit(model, "x.npy", attacks="pgd", out="run")

    result = run(resize=(14, 18), interpolation=InterpolationMode.BICUBIC)
    assert "--resize 14x18 --interpolation bicubic" in repeating(result.store)
    assert (
        pa.transfer(pa.open_run("run"), result.model, progress=False).pairs[0].transfer.value == 1
    )
    with pytest.raises(pa.InputError, match="other resizing"):
        run(resize=18, interpolation="bicubic")


def test_a_run_without_resize_keeps_the_digest_that_older_runs_stored():
    stored = "Framing(size=(8, 8), channels=3, mode='squash', crop_fraction=1.0, "
    assert str(Framing((8, 8), 3)) == stored + "interpolation='bilinear')"


def test_a_torchvision_model_keeps_the_part_that_was_not_given(tmp_path):
    from safetensors.torch import save_file
    from torchvision.models import squeezenet1_1

    with torch.random.fork_rng():
        save_file(squeezenet1_1().state_dict(), weights := tmp_path / "net.safetensors")
    [photo] = noise(1, 300, 260)
    for options, expected in [
        ({"resize": 232}, (232, 224, "bilinear")),
        ({"interpolation": "bicubic"}, (256, 224, "bicubic")),
    ]:
        model = pa.load_model("torchvision:squeezenet1_1", weights=weights, **options)
        assert np.array_equal(frame(photo, model.framing), by_torchvision(photo, *expected))
