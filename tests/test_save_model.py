"""A defended model as a file that runs by itself."""

from functools import reduce

import numpy as np
import pytest
import torch
from torch import nn
from toys import noise, small_cnn

import pixelaudit as pa
from pixelaudit.deploy.filters import steps_of

onnxruntime = pytest.importorskip("onnxruntime")
FILTERS = ["bit-depth", "median", "median:size=4", "gaussian", "repair", "jpeg", "jpeg:quality=20"]


@pytest.mark.parametrize("text", FILTERS)
def test_each_filter_in_pytorch_gives_the_same_grey_levels(text):
    defence, rng = pa.defences.parse(text), np.random.default_rng(0)
    for seed in range(12):
        height, width = rng.integers(1, 40 if seed % 3 else 6, 2)
        images = noise(2, height, width, 3 if seed % 4 else 1, seed)
        images[1] = images[1] // 8 + 100
        found = reduce(lambda x, step: step(x), steps_of(defence), torch.tensor(images).float())
        assert np.array_equal(found, defence(images)), images.shape


def run_onnx(path, images):
    planes = images.transpose(0, 3, 1, 2).astype(np.float32)
    return onnxruntime.InferenceSession(path).run(None, {"pixels": planes})[0]


@pytest.mark.parametrize(
    "defences",
    [
        ["masking:pixels=2"],
        ["masking:lattices=3", "repair"],
        ["jpeg", "median", "gaussian", "bit-depth"],
    ],
)
def test_an_onnx_file_gives_the_same_scores(defences, tmp_path):
    model = pa.defended(pa.load_model(small_cnn(), size=12, mean=0.1, std=0.9), *defences)
    path, images = pa.save_model(model, tmp_path / "net.onnx"), noise(5, seed=3)
    assert np.allclose(run_onnx(path, images), model.classify(images), atol=1e-4)


def test_a_pt2_file_holds_the_threshold_and_nothing_of_pixelaudit(tmp_path):
    net = nn.Sequential(small_cnn(classes=1), nn.Sigmoid())
    model = pa.defended(pa.load_model(net, threshold=0.3), "masking:lattices=3")
    images = noise(9)
    program = torch.export.load(pa.save_model(model, tmp_path / "net.pt2", images))
    found = program.module()(torch.tensor(images).permute(0, 3, 1, 2).float())
    ready = model.calibrated(images[0])
    assert found.argmax(1).tolist() == list(map(ready.rule.best, ready.logits(images)))
    assert not any("pixelaudit" in str(node.target) for node in program.graph.nodes)


def test_an_onnx_model_is_certified_and_saved_like_its_module(tmp_path):
    images, source = noise(6), pa.save_model(small_cnn(), tmp_path / "bare.onnx", noise(2))
    models = [
        pa.defended(m, "masking:lattices=4")
        for m in (small_cnn(), pa.load_model(source, scale=255))
    ]
    one, other = (pa.certify(m, images, progress=False, allow_chance=True) for m in models)
    assert [o.status for o in one.outcomes] == [o.status for o in other.outcomes]
    path = pa.save_model(models[1], tmp_path / "masked.onnx")
    assert np.allclose(run_onnx(path, images), models[0].classify(images), atol=1e-4)


def test_what_cannot_be_saved_leaves_no_file(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            scores = x.mean((2, 3)) - 1
            return scores if x.shape[0] < 9 else -scores

    with pytest.raises(pa.InputError, match="cannot be seen from PyTorch"):
        pa.save_model(lambda x: x.mean((1, 2)) - 9, tmp_path / "a.onnx", noise(2))
    with pytest.raises(pa.InputError, match="differed from its own"):
        pa.save_model(Branching(), tmp_path / "a.onnx", noise(7))
    with pytest.raises(pa.InputError, match="input size"):
        pa.save_model(small_cnn(), tmp_path / "a.onnx")
    with pytest.raises(pa.InputError, match=r"\.pt2 or \.onnx"):
        pa.save_model(small_cnn(), tmp_path / "a.pkl")
    assert not list(tmp_path.iterdir())
