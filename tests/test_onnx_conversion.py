"""ONNX files get gradients and the cone from a module, while onnxruntime judges."""

import pickle
import sys

import numpy as np
import onnx
import pytest
import torch
from architectures import Apply
from onnx import helper
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from torch import nn
from toys import access_to, audit, noise, probes, score, small_cnn

import pixelaudit as pa
from pixelaudit.models import onnx_module

ATTACKS = ["pixel", "fgsm:eps=1/255"]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def exported(folder, first=None, last=None, example=None, **options):
    ends = [Apply("", step or (lambda x: x)) for step in (first, last)]
    example = torch.zeros(1, 3, 12, 12) if example is None else example
    net, path = nn.Sequential(ends[0], small_cnn(), ends[1]).eval(), folder / "net.onnx"
    torch.onnx.export(net, (example,), path, input_names=["x"], dynamo=False, **options)
    return path


def verdicts(result):
    return [(outcome.status, outcome.prediction) for outcome in result.outcomes]


@pytest.fixture(scope="module")
def expected():
    found = verdicts(audit(small_cnn(), noise(6), attacks=ATTACKS))
    assert {status for status, _ in found} == {"fooled", "not_found"}
    return found


FORMS = {
    "a batch of one": {},
    "a batch of four": {"example": torch.zeros(4, 3, 12, 12), "last": lambda z: z.view(4, 4)},
    "any batch": {"dynamic_axes": {"x": {0: "n"}}, "last": lambda z: z.view(z.shape[0], -1)},
    "an old opset": {"opset_version": 9, "keep_initializers_as_inputs": True},
    "no batch": {"example": torch.zeros(3, 12, 12), "first": lambda x: x[None]},
    "a constant row": {"last": lambda z: torch.cat([z, torch.full((1, 1), -9.0)], 1)},
    "bytes, channels last": {
        "example": torch.zeros(1, 12, 12, 3, dtype=torch.uint8),
        "first": lambda x: x.permute(0, 3, 1, 2).float() / 255,
    },
    "a softmax": {"last": lambda z: (z * 1).softmax(1)},
    "several outputs": {"last": lambda z: (z.argmax(1), z.softmax(1), z.topk(2).values.exp()[:0])},
    "an argmax": {"last": lambda z: z.argmax(1)},
}


@pytest.mark.parametrize("form", FORMS)
def test_it_has_the_outcomes_of_the_module(form, expected, tmp_path):
    options = {"classes": 4} if form == "an argmax" else {}
    model = pa.load_model(exported(tmp_path, **FORMS[form]), **options)
    result = audit(model, noise(6), attacks=ATTACKS)
    assert verdicts(result) == expected
    assert all(model.calibrated(o.image).logits(o.image[None]).argmax() == o.prediction
               for o in result.outcomes if o.examples)  # fmt: skip
    assert [file.name for file in tmp_path.iterdir()] == ["net.onnx"]


def test_the_cone_agrees_with_onnxruntime(tmp_path):
    def first(x):
        return nn.functional.max_pool2d(x.reshape(1, 3, 12, 12), 3, 1, 1)

    model = pa.load_model(exported(tmp_path, first), mean=(0.1, 0.2, 0.3), std=0.9, bgr=True)
    model, access = access_to(model, image := noise(1)[0])
    assert access.evaluator == "cone"
    assert "dense from" not in access.reasons[0]
    np.testing.assert_allclose(*score(model, access, probes(image, 20)), atol=1e-3)


def test_weights_in_another_file_are_converted_and_travel(expected, tmp_path):
    path = exported(tmp_path)
    onnx.save(
        onnx.load(path), path, save_as_external_data=True, location="net.onnx.data",
        size_threshold=100,
    )  # fmt: skip
    model = pa.load_model(path)
    assert verdicts(audit(model, noise(6), attacks=ATTACKS)) == expected
    parcel = pickle.dumps(model)
    for file in ("net.onnx", "net.onnx.data"):
        (tmp_path / file).unlink()
    _, access = access_to(pickle.loads(parcel), noise(1)[0], "pgd")
    assert not access.gradients.problem


def test_a_quantised_file_gets_straight_through_gradients(tmp_path):
    class Samples(CalibrationDataReader):
        left = iter(noise(8).transpose(0, 3, 1, 2)[:, None] / np.float32(255))

        def get_next(self):
            return next(({"x": image} for image in self.left), None)

    quantize_static(exported(tmp_path), tmp_path / "int8.onnx", Samples())
    result = audit(tmp_path / "int8.onnx", noise(4), attacks="pgd")
    assert [outcome.status for outcome in result.outcomes] == ["fooled"] * 4


def test_a_half_precision_file_gets_gradients(tmp_path):
    example = torch.zeros(1, 3, 12, 12, dtype=torch.float16)
    torch.onnx.export(small_cnn().half(), (example,), tmp_path / "half.onnx", dynamo=False)
    result = audit(tmp_path / "half.onnx", noise(4), attacks="pgd")
    assert [outcome.status for outcome in result.outcomes] == ["fooled"] * 4


def assert_falls_back(path, cause):
    model, access = access_to(path, image := noise(1)[0], "pixel-grad")
    assert (access.evaluator, access.gradients.problem) == ("dense", "it gives scores alone")
    assert cause in access.reasons[0]
    np.testing.assert_array_equal(*score(model, access, probes(image, 5)))


def test_a_call_that_cannot_be_converted_is_named(tmp_path):
    model = onnx.load(path := exported(tmp_path))
    output, model.graph.node[-1].output[0] = model.graph.node[-1].output[0], "z"
    model.graph.node.append(helper.make_node("Scaler", ["z"], [output], domain="ai.onnx.ml",
                                             offset=[0.0], scale=[2.0]))  # fmt: skip
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, path)
    assert_falls_back(path, "Scaler")


def test_a_wrong_conversion_is_not_used(tmp_path, monkeypatch):
    honest = onnx_module.ConvertModel
    monkeypatch.setattr(onnx_module, "ConvertModel", lambda m: nn.Sequential(honest(m), nn.Tanh()))
    assert_falls_back(exported(tmp_path), "differed from onnxruntime")


def test_a_missing_converter_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx2pytorch", None)
    assert_falls_back(exported(tmp_path), "pip install '.[onnx]'")
