import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from toys import audit, constant, noise, small_cnn

import pixelaudit as pa
from pixelaudit.core.resize import frame

SOURCE = """
from torch import nn
from sizes import CLASSES

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, CLASSES))
"""


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "sizes.py").write_text("CLASSES = 3\n")
    (tmp_path / "json.py").write_text(SOURCE)
    return f"{tmp_path / 'json.py'}:build"


def test_a_module_gets_nchw_floats_less_mean_over_std():
    images = noise(2, 2, 3)
    planes = images.transpose(0, 3, 1, 2)
    np.testing.assert_allclose(
        pa.load_model(torch.nn.Flatten()).raw(images), planes.reshape(2, -1) / 255, rtol=1e-6
    )
    caffe = pa.load_model(torch.nn.Flatten(), mean=(1, 2, 3), std=2, scale=255, bgr=True)
    expected = (planes[:, ::-1] - np.array([1, 2, 3])[:, None, None]) / 2
    np.testing.assert_allclose(caffe.raw(images), expected.reshape(2, -1))


@pytest.mark.parametrize("form", ["safetensors", "state_dict", "checkpoint"])
def test_a_factory_with_weights(form, factory, tmp_path):
    state = {"1.weight": torch.zeros(3, 12), "1.bias": torch.tensor([1.0, 2.0, 3.0])}
    path = tmp_path / f"weights.{form}"
    if form == "safetensors":
        save_file(state, path)
    else:
        nested = {
            "epoch": 3,
            "state_dict": {f"module.{key}": value for key, value in state.items()},
        }
        torch.save(state if form == "state_dict" else nested, path)
    assert pa.load_model(factory, weights=path).raw(noise(1, 2, 2)).tolist() == [[1, 2, 3]]


def test_weights_that_would_run_code_or_do_not_fit_are_refused(factory, tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"1.weight": Touches()}, tmp_path / "code.pt")
    torch.save({"1.weight": torch.zeros(3, 12)}, tmp_path / "partial.pt")
    with pytest.raises(pa.InputError, match="could run code"):
        pa.load_model(factory, weights=tmp_path / "code.pt")
    assert not (tmp_path / "touched").exists()
    with pytest.raises(pa.InputError, match=r"does not fit.*1\.bias"):
        pa.load_model(factory, weights=tmp_path / "partial.pt")


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    net = timm.create_model("resnet10t.c3_in1k").eval()
    path = tmp_path_factory.mktemp("timm") / "weights.safetensors"
    save_file(net.state_dict(), path)
    return net, pa.load_model("timm:resnet10t.c3_in1k", weights=path, device="cpu")


@pytest.mark.parametrize("shape", [(300, 451), (333, 200), (190, 190)])
def test_timm_models_get_timm_s_own_preprocessing(resnet, shape):
    net, model = resnet
    [image] = noise(1, *shape)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    with torch.no_grad():
        expected = net(transform(Image.fromarray(image))[None])
    np.testing.assert_allclose(model.raw(frame(image, model.framing)[None]), expected, atol=1e-6)


def test_timm_models_know_their_class_names(resnet):
    classes = resnet[1].classes
    assert classes.name(281) == "tabby"
    assert [classes.index(text) for text in ("n02123045", "Tabby_cat", "281")] == [281] * 3
    with pytest.raises(pa.InputError, match="several classes"):
        classes.index("maillot")


def test_a_grey_model_is_recognised():
    result = audit(small_cnn(channels=1), noise(1), attacks="random:queries=1")
    assert result.info.size == [12, 12, 1]
    assert "made grey" in str(result)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (constant, {"mean": 0.5}, "mean would be ignored"),
        (torch.nn.Flatten(), {"mean": (125, 123, 114)}, "scale=255"),
        (torch.nn.Flatten(), {"mean": (0.5, 0.5)}, "one number or three"),
        (torch.nn.Flatten(), {"std": 0}, "above zero"),
        (torch.nn.Flatten(), {"device": "tpu"}, "device must be"),
        (torch.nn.Flatten, {}, "not a model"),
        (constant, {"size": "32x"}, "such as 32x32"),
        (constant, {"size": 100_000}, "past the limit"),
        (constant, {"classes": ["a", "b"]}, "3 classes, but 2 names"),
        (lambda x: np.zeros(len(x), int), {}, "only its answer.*classes="),
        (lambda x: np.full(len(x), 7.0), {}, "class numbers"),
        (lambda x: np.zeros((len(x), 3, 4)), {}, "a grid of shape"),
        (lambda x: np.zeros((2, 3)), {}, "not a row of scores"),
        (lambda x: constant(x) * np.nan, {}, "NaN"),
        ("timm:no_such_net", {}, "cannot load timm:no_such_net"),
    ],
)
def test_what_cannot_work_is_refused(source, options, message):
    with pytest.raises(pa.InputError, match=message):
        audit(pa.load_model(source, **options), noise(1))


def test_a_random_model_is_named():
    rng = np.random.default_rng(0)
    result = audit(
        lambda x: constant(x) + rng.normal(size=(len(x), 3)) / 9,
        noise(1),
        attacks="random:queries=1",
    )
    assert "different scores for the same image" in str(result)
