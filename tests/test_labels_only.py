"""Models that give only their answer."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnx
import pytest
import torch
from architectures import Apply
from onnx import TensorProto, helper
from PIL import Image
from torch import nn
from torch.nn import functional
from toys import access_to, audit, flat, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.metrics.rates import Rate

NAMES = ["red", "green", "blue"]


def brightest(images):
    return images.sum((1, 2), dtype=int).argmax(1)


def tinted():
    """One image of each class. One pixel fools the first two, and cannot fool the third."""
    images = flat(100, 4, 4, count=3)
    for label, lead in enumerate((2, 2, 100)):
        images[label, :, :, label] += lead
    return images


def assert_known_outcomes(model, labels=(0, 1, 2)):
    result = audit(model, tinted(), labels, "corners")
    assert [o.status for o in result.outcomes] == ["fooled", "fooled", "not_found"]
    assert all(brightest(o.image[None]) == o.prediction != o.label for o in result.outcomes[:2])
    assert (result.info.output, result.info.classes) == ("labels", 3)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda a: a, {}),
        (lambda a: a[:, None].astype(np.int32), {}),
        (lambda a: a.tolist(), {}),
        (lambda a: tuple(a.tolist()), {}),
        (torch.from_numpy, {}),
        (lambda a: list(torch.from_numpy(a)), {}),
        (lambda a: a.astype(np.uint8), {"output": "labels"}),
        (lambda a: a.astype(float), {"output": "labels", "classes": 3}),
        (lambda a: np.eye(3)[a], {"output": "labels"}),
        (lambda a: [NAMES[i] for i in a], {"classes": NAMES}),
        (lambda a: np.array(NAMES, "S")[a], {"classes": NAMES}),
        (lambda a: {"label": a, "confidence": np.ones(len(a))}, {"output": "labels"}),
    ],
)
def test_each_form_of_an_answer(form, options):
    assert_known_outcomes(pa.load_model(lambda images: form(brightest(images)), **options))


def test_names_are_matched_to_those_of_the_data():
    model = pa.load_model(lambda images: [NAMES[i] for i in brightest(images)])
    outcomes = audit(model, tinted(), NAMES, "corners").outcomes
    assert [outcome.status for outcome in outcomes] == ["fooled", "fooled", "not_found"]


@pytest.mark.parametrize(
    ("form", "options", "labels", "message"),
    [
        (lambda a: a, {}, None, "does not settle its classes.*classes="),
        (lambda a: a, {}, [0, 2, 2], "does not settle its classes"),
        (lambda a: a + 5, {}, [0, 1, 2], "answered 5, which is not one of its 3 .*classes="),
        (lambda a: a + 5.0, {}, None, "output=.labels"),
        (lambda a: a.astype(np.uint8), {}, None, "output=.labels"),
        (lambda a: (a, a * 0.5), {}, None, "output="),
        (lambda a: (a, a), {"output": "labels"}, [0, 1, 2], "output_name="),
        (lambda a: a + 0.5, {"output": "labels"}, [0, 1, 2], "neither a class number nor a name"),
        (lambda a: np.eye(3)[a] / 2, {"output": "labels"}, [0, 1, 2], "not one class for each"),
        (lambda a: ["cat"] * len(a), {"classes": NAMES}, None, "answered 'cat'"),
        (lambda a: a * 0, {"classes": 3}, None, "whatever it is shown"),
        (lambda a: a, {"classes": 1}, None, "2 or more"),
    ],
)
def test_what_is_unclear_stops_the_run(form, options, labels, message):
    with pytest.raises(pa.InputError, match=message):
        audit(pa.load_model(lambda x: form(brightest(x)), **options), tinted(), labels, "corners")


def test_onnx_that_gives_a_class_name(tmp_path):
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["means"], axes=[2, 3], keepdims=0),
        helper.make_node("ArgMax", ["means"], ["index"], axis=1, keepdims=0),
        helper.make_node("Gather", ["names", "index"], ["name"]),
    ]
    names = helper.make_tensor("names", TensorProto.STRING, [3], [n.encode() for n in NAMES])
    ends = [
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, 4, 4])],
        [helper.make_tensor_value_info("name", TensorProto.STRING, ["n"])],
    ]
    graph = helper.make_graph(nodes, "net", *ends, [names])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    onnx.save(model, tmp_path / "net.onnx")
    assert_known_outcomes(pa.load_model(tmp_path / "net.onnx", classes=NAMES))


@pytest.mark.parametrize(("datatype", "answers"), [("INT64", [0, 1, 2]), ("BYTES", NAMES)])
def test_a_server(datatype, answers):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply({"inputs": [{"name": "x", "datatype": "UINT8", "shape": [-1, 4, 4, 3]}]})

        def do_POST(self):
            [tensor] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
            data = [answers[i] for i in brightest(np.reshape(tensor["data"], tensor["shape"]))]
            output = {"name": "y", "datatype": datatype, "shape": [len(data), 1], "data": data}
            self.reply({"outputs": [output]})

        def reply(self, content):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/v2/models/net"
            assert_known_outcomes(pa.load_model(url, classes=NAMES))
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "decide",
    [
        lambda z: z.argmax(1),
        lambda z: z.softmax(1).max(-1, keepdim=True).indices.int(),
        lambda z: z.topk(1).indices,
        lambda z: functional.one_hot(z.argmax(1), 4).float(),
    ],
)
def test_a_module_is_searched_before_its_argmax(decide):
    attacks, images = ["pixel", "fgsm:eps=1/255", "square:eps=2/255,queries=50"], noise(5)
    model = pa.load_model(nn.Sequential(small_cnn(), Apply("", decide)), classes=4)
    found, expected = (audit(net, images, attacks=attacks).outcomes for net in (model, small_cnn()))
    assert {outcome.status for outcome in expected} == {"fooled", "not_found"}
    assert [(o.status, o.prediction) for o in found] == [(o.status, o.prediction) for o in expected]


def test_a_module_is_searched_before_its_threshold():
    net = nn.Sequential(Apply("", lambda x: x.mean((1, 2, 3)) > 100.5 / 255))
    outcomes = audit(net, np.concatenate([flat(100), flat(90)]), attacks="pgd").outcomes
    assert [outcome.status for outcome in outcomes] == ["fooled", "not_found"]


@pytest.mark.parametrize(
    ("decide", "evaluator"),
    [
        (lambda z: 3 - z.argmax(1), "auto"),
        (lambda z: z.argmin(1), "auto"),
        (lambda z: z.argmax(1).tolist(), "auto"),
        (lambda z: z.argmax(1), "dense"),
    ],
)
def test_any_other_decision_gets_no_gradients_and_no_scores(decide, evaluator):
    model = pa.load_model(nn.Sequential(small_cnn(), Apply("", decide)), classes=4)
    _, access = access_to(model, noise(1)[0], "pgd", evaluator=evaluator)
    assert access.gradients.problem == "it gives only its answer"
    assert not access.has_scores
    assert access.unsaturated is None


def test_randomness_is_seen_though_plain_images_always_get_one_answer():
    rng = np.random.default_rng(0)
    noisy = pa.load_model(lambda x: x.mean((1, 2, 3)) + rng.normal(size=len(x)) > 200)
    assert noisy.calibrated(flat(100)[0]).is_random
    assert not pa.load_model(lambda x: x.mean((1, 2, 3)) > 200).calibrated(flat(100)[0]).is_random


def test_hardening_is_refused(tmp_path):
    model = pa.load_model(nn.Sequential(small_cnn(), Apply("", lambda z: z.argmax(1))))
    with pytest.raises(pa.InputError, match="hardening needs scores"):
        pa.harden(model, noise(40), np.arange(40) % 4, out=tmp_path / "new.safetensors")


def test_transfer_takes_the_classes_of_the_run():
    run = audit(lambda images: images.sum((1, 2)) / 255, tinted(), [0, 1, 2], "corners")
    [pair] = pa.transfer(run, brightest, progress=False).pairs
    assert pair.transfer == Rate(2, 2)


def test_the_command_resumes_and_refuses_another_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    for number, image in enumerate(tinted()):
        Image.fromarray(image).save(f"images/{number}.png")
    command = [
        "run",
        "net.py:build",
        "images",
        "--output",
        "labels",
        "--classes",
        "3",
        "-a",
        "corners",
        "--out",
        "run",
    ]
    code = "def build():\n    return lambda x: x.sum((1, 2)).{}(1) * 1.0\n"
    for choice, status in [("argmax", 0), ("argmax", 0), ("argmin", 2)]:
        (tmp_path / "net.py").write_text(code.format(choice) + "#" * status)
        assert main(command) == status
