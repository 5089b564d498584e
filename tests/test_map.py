import numpy as np
import pytest
from PIL import Image
from toys import Linear, noise

import pixelaudit as pa

[IMAGE] = noise(1, 5, 9)


def linear():
    weights = np.random.default_rng(0).normal(size=(3, 5, 9, 3)) / 255
    bias = np.array([2.0, 0, 0]) - (weights * IMAGE).sum(axis=(1, 2, 3))
    towards = weights[1:] - weights[0]
    return Linear(weights, bias), np.maximum(towards * (255 - IMAGE), -towards * IMAGE).sum(axis=3)


def test_the_map_of_a_linear_model_is_its_closed_form(tmp_path):
    net, gains = linear()
    harm = pa.pixel_map(pa.load_model(net, classes=["$a", "_b$", "$c$"]), IMAGE, progress=False)
    assert (harm.label, harm.margin, harm.stride) == (0, pytest.approx(2, abs=1e-4), 1)
    np.testing.assert_allclose(harm.drop, gains.max(axis=0), atol=1e-4)
    assert np.array_equal(harm.towards, 1 + gains.argmax(axis=0))
    assert np.array_equal(harm.fools, gains.max(axis=0) > 2)
    assert Image.open(harm.save(tmp_path)).width > 500
    assert np.array_equal(np.load(tmp_path / "map.npz")["drop"], harm.drop)
    with pytest.raises(pa.InputError, match="not an empty folder"):
        harm.save(tmp_path)


def test_a_stride_probes_the_middle_of_each_block():
    net, gains = linear()
    harm = pa.pixel_map(net, IMAGE, stride=4, progress=False)
    assert np.argwhere(harm.probed).tolist() == [[r, c] for r in (2, 4) for c in (2, 6, 8)]
    np.testing.assert_allclose(harm.drop[:4, 4:8], gains.max(axis=0)[2, 6], atol=1e-4)


def test_a_map_is_of_one_image():
    with pytest.raises(pa.InputError, match="holds 2"):
        pa.pixel_map(linear()[0], noise(2, 5, 9))
