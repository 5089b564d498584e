"""A served model: against a real MLServer, and against a mock for what servers do wrong."""

import base64
import json
import os
import socket
import subprocess
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from toys import audit, facts, noise

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.models import http_client, server_client

MLSERVER = Path(__file__).parents[1] / ".venv-mlserver/bin/mlserver"
TOKEN = "s3cret/Token-of.ours"
INPUT = {"name": "image", "datatype": "FP32", "shape": [-1, 3, 4, 5]}
RUNTIME = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class Brightest(MLModel):
    async def predict(self, request):
        scores = NumpyCodec.decode_input(request.inputs[0]).sum((2, 3))
        outputs = [NumpyCodec.encode_output("scores", scores)]
        return InferenceResponse(model_name=self.name, outputs=outputs)
"""


def brightest(images):
    return images.sum((1, 2)) / 255


class MLServer:
    def __init__(self, folder):
        with socket.socket() as one, socket.socket() as other:
            for held in (one, other):
                held.bind(("127.0.0.1", 0))
            http, grpc = (held.getsockname()[1] for held in (one, other))
        settings = {"host": "127.0.0.1", "http_port": http, "grpc_port": grpc, "debug": False}
        settings |= {"metrics_endpoint": None, "parallel_workers": 0}
        model = {"name": "net", "implementation": "runtime.Brightest", "inputs": [INPUT]}
        (folder / "settings.json").write_text(json.dumps(settings))
        (folder / "model-settings.json").write_text(json.dumps(model))
        (folder / "runtime.py").write_text(RUNTIME)
        self.folder, self.url = folder, f"http://127.0.0.1:{http}/v2/models/net"
        self.grpc_url = f"grpc://127.0.0.1:{grpc}/v2/models/net"

    def start(self):
        own = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        self.process = subprocess.Popen([MLSERVER, "start", "."], cwd=self.folder, env=own)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def wait_until_ready(self):
        while self.process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/ready", trust_env=False).is_success:
                    return
            time.sleep(0.1)
        pytest.fail("MLServer did not start")


@pytest.mark.skipif(not MLSERVER.exists(), reason="needs `make mlserver`")
def test_a_real_server_that_restarts_during_a_run(tmp_path, monkeypatch):
    server, images, calls = MLServer(tmp_path), noise(6, 4, 5), []
    once = http_client.HttpClient._once

    def with_a_restart(client, *request):
        calls.append(request[0])
        if len(calls) == 12:
            server.stop()
            server.start()
        return once(client, *request)

    server.start()
    try:
        server.wait_until_ready()
        monkeypatch.setattr(http_client.HttpClient, "_once", with_a_restart)
        result = audit(pa.load_model(f"{server.url}/infer", retries=12), images, attacks="corners")
        with pytest.raises(pa.InputError, match="HTTP 404"):
            pa.load_model(f"{server.url}2")
        by_grpc = pa.load_model(server.grpc_url, retries=1)
        assert facts(audit(by_grpc, images, attacks="corners").outcomes) == facts(result.outcomes)
        with pytest.raises(pa.InputError, match="gRPC NOT_FOUND"):
            pa.load_model(f"{server.grpc_url}2")
    finally:
        server.stop()
    with pytest.raises(pa.ModelError, match=r"no answer.*in 2 tries"):
        by_grpc.raw(images)
    assert len(calls) > 20
    assert facts(result.outcomes) == facts(audit(brightest, images, attacks="corners").outcomes)
    assert {outcome.status for outcome in result.outcomes} == {"fooled", "not_found"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"inputs": [INPUT]})

    def do_POST(self):
        [tensor] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
        self.server.seen.append((tensor["shape"][0], self.headers["Authorization"]))
        if fault := self.server.faults and self.server.faults.pop(0):
            with suppress(OSError):
                fault(self)
            return
        scores = np.reshape(tensor["data"], tensor["shape"]).sum((2, 3)).ravel().tolist()
        self.answer(200, {"outputs": [{"name": "y", "datatype": "FP32", "data": scores}]})

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen, server.faults, server.waits = [], [], []
    server.url = f"http://127.0.0.1:{server.server_port}/v2/models/net"
    monkeypatch.setenv("PIXELAUDIT_TOKEN", TOKEN)
    monkeypatch.setattr(server_client.time, "sleep", server.waits.append)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def says(status, **headers):
    return lambda handler: handler.answer(
        status, {"error": str(handler.headers["Authorization"])}, **headers
    )


def test_batches_are_bounded_and_requests_are_spaced(mock):
    images = noise(10, 4, 5)
    model = pa.load_model(mock.url, max_batch=4, rate_limit=0.01)
    np.testing.assert_allclose(model.raw(images), brightest(images), rtol=1e-5)
    assert sorted(mock.seen) == [(count, f"Bearer {TOKEN}") for count in (2, 4, 4)]
    assert mock.waits == pytest.approx([0] + [100] * 5, abs=10)


def test_retries_back_off_and_end(mock):
    model, images = pa.load_model(mock.url, retries=3, timeout=0.2), noise(1, 4, 5)
    mock.faults += [
        None,
        says(503),
        lambda _: threading.Event().wait(0.5),
        says(429, Retry_After=7),
    ]
    assert np.array_equal(model.raw(images), model.raw(images))
    assert mock.waits == [0.25, 0.5, 7]
    mock.faults += [says(503)] * 9
    with pytest.raises(pa.ModelError, match=r"HTTP 503.*in 4 tries"):
        model.raw(images)


def endless(handler):
    handler.answer(200, [])
    while True:
        handler.wfile.write(bytes(2**20))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (says(401), "set PIXELAUDIT_TOKEN"),
        (says(413), "max_batch="),
        (says(307, Location="/elsewhere"), "HTTP 307"),
        (says(200), "no outputs of the shapes"),
        (endless, "past the limit of 64 MiB"),
    ],
)
def test_what_a_retry_cannot_mend_fails_at_once(mock, fault, message):
    mock.faults.append(fault)
    with pytest.raises(pa.InputError, match=message):
        audit(mock.url, noise(1, 4, 5))
    assert len(mock.seen) == 1


def test_the_token_reaches_no_file_and_no_output(mock, tmp_path, capsys, caplog):
    caplog.set_level("DEBUG")
    np.save(tmp_path / "x.npy", noise(2, 4, 5))
    command = ["run", mock.url, str(tmp_path / "x.npy"), "-a", "corners", "--json", "--out"]
    command.insert(3, "--allow-chance")
    assert main([*command, str(tmp_path / "whole")]) == 0
    mock.faults += [None] * 8 + [says(422)] * 9
    assert main([*command, str(tmp_path / "broken")]) == 3
    assert main(["defend", str(tmp_path / "whole")]) == 2
    assert main(["run", mock.url.replace("//", f"//me:{TOKEN}@"), command[2]]) == 2
    said = "".join(capsys.readouterr()) + caplog.text
    assert "Bearer ***" in said
    assert "s3cret" not in said
    assert not any(b"s3cret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_token_is_not_sent_in_the_clear(monkeypatch):
    """Making a client opens no connection."""
    monkeypatch.setenv("PIXELAUDIT_TOKEN", TOKEN)
    with pytest.raises(pa.InputError, match="unencrypted"):
        http_client.HttpClient(urlsplit("http://model.invalid"), http_client.Wanted())


def replying(outputs):
    """`outputs` makes each output of a reply from the true scores."""

    def do_post(handler):
        [tensor] = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))["inputs"]
        arrays = outputs(np.reshape(tensor["data"], tensor["shape"]).sum((2, 3)))
        reply = [
            {"name": name, "datatype": "FP32", "shape": a.shape, "data": a.ravel().tolist()}
            for name, a in sorted(arrays.items())
        ]
        handler.answer(200, {"outputs": reply})

    return do_post


def test_a_reply_is_read_by_name_and_shape(mock, monkeypatch):
    images = noise(6, 4, 5)
    monkeypatch.setattr(Handler, "do_POST", replying(lambda s: {"y": s, "a": s[:, ::-1]}))
    with pytest.raises(pa.InputError, match="output_name="):
        audit(mock.url, images)
    result = audit(pa.load_model(mock.url, output_name="y"), images, attacks="corners")
    assert facts(result.outcomes) == facts(audit(brightest, images, attacks="corners").outcomes)


@pytest.mark.parametrize("cut", [lambda s: s[:8], lambda s: s[: max(len(s) // 3 * 2, 8)].ravel()])
def test_a_reply_with_too_few_rows_is_never_spread_over_the_images(mock, monkeypatch, cut):
    images = noise(3, 4, 5)
    monkeypatch.setattr(Handler, "do_POST", replying(lambda s: {"y": cut(s)}))
    result = audit(pa.load_model(mock.url, max_batch=30), images, attacks="random:queries=30")
    assert [outcome.status for outcome in result.outcomes] == ["error"] * 3


@pytest.mark.parametrize(
    "echo",
    [
        lambda handler: f"bad token {TOKEN[:5]}...",
        lambda handler: f"token ending in {TOKEN[-4:].upper()} has expired",
        lambda handler: f"Basic {base64.b64encode(b'x' + TOKEN.encode()).decode()}",
        lambda handler: f"no route for {handler.path}",
    ],
)
def test_no_piece_of_a_token_or_of_a_key_in_the_path_is_kept(mock, echo, tmp_path, capsys):
    np.save(tmp_path / "x.npy", noise(2, 4, 5))
    url = mock.url.replace("/v2", "/k3y-in-path/v2")
    mock.faults += [None] * 8 + [lambda handler: handler.answer(422, {"error": echo(handler)})] * 9
    command = ["run", url, str(tmp_path / "x.npy"), "-a", "corners", "--allow-chance"]
    assert main([*command, "--out", f"{tmp_path}/r"]) == 3
    kept = "".join(capsys.readouterr()).encode()
    kept += b"".join((tmp_path / "r" / name).read_bytes() for name in ("run.sqlite", "report.html"))
    assert b"***" in kept
    assert not any(piece in kept for piece in (b"s3cr", b"OURS", b"k3y", b"VG9rZW4", b"127.0.0.1"))


def serve_as(monkeypatch, pages, infer):
    """`pages` are the server's metadata by address. `infer` answers a request and its images."""

    def do_get(handler):
        page = pages.get(handler.path)
        handler.answer(404 if page is None else 200, page)

    def do_post(handler):
        body = handler.rfile.read(int(handler.headers["Content-Length"]))
        end = int(handler.headers.get("Inference-Header-Content-Length", len(body)))
        request = json.loads(body[:end])
        [tensor] = request["inputs"]
        is_binary = "data" not in tensor
        dtype = tensor["datatype"].replace("FP", "float")
        values = np.frombuffer(body[end:], dtype) if is_binary else np.array(tensor["data"])
        assert not is_binary or tensor["parameters"] == {"binary_data_size": values.nbytes}
        handler.server.seen.append((len(values := values.reshape(tensor["shape"])), is_binary))
        infer(handler, request, values, is_binary)

    monkeypatch.setattr(Handler, "do_GET", do_get)
    monkeypatch.setattr(Handler, "do_POST", do_post)


def as_triton(handler, request, values, is_binary):
    if len(values) > 4:
        return handler.answer(400, {"error": "inference request batch-size must be <= 4 for 'net'"})
    if not (is_binary and request["parameters"]["binary_data_output"]):
        return handler.answer(400, {"error": "FP16 data via JSON is not supported"})
    scores = values.sum((2, 3), dtype="f").astype("<f2")
    parts = {"name": ("BYTES", [len(scores)], b"\3\0\0\0cat" * len(scores))}
    parts["scores"] = "FP16", scores.shape, scores.tobytes()
    outputs = [
        {"name": name, "datatype": kind, "shape": shape, "parameters": {"binary_data_size": len(b)}}
        for name, (kind, shape, b) in parts.items()
    ]
    start = json.dumps({"outputs": outputs}).encode()
    handler.send_response(200)
    handler.send_header("Inference-Header-Content-Length", len(start))
    handler.end_headers()
    return handler.wfile.write(start + b"".join(data for _, _, data in parts.values()))


HALVES = {"/v2/models/net": {"inputs": [INPUT | {"datatype": "FP16"}]}}
TRITON = {
    "/v2": {"name": "triton", "extensions": ["model_configuration", "binary_tensor_data"]},
    "/v2/models/net/config": {"max_batch_size": 4},
}
KSERVE = {"/v2": {"name": "kserve", "extensions": ["model_repository_extension"]}}


@pytest.mark.parametrize(
    ("pages", "options"), [(TRITON, {}), (KSERVE, {"max_batch": 4}), ({}, {"max_batch": 4})]
)
def test_half_precision_goes_in_binary_and_within_the_batch_limit(
    mock, monkeypatch, pages, options
):
    serve_as(monkeypatch, HALVES | pages, as_triton)
    images = noise(10, 4, 5)
    model = pa.load_model(mock.url, **options).calibrated(images[0])
    np.testing.assert_allclose(model.raw(images), brightest(images), rtol=2e-3)
    assert model.outputs(images[:2])["name"].tolist() == [b"cat"] * 2
    assert max(mock.seen) == (4, True)


def test_a_batch_limit_that_is_hidden_names_its_option(mock, monkeypatch):
    serve_as(monkeypatch, HALVES, as_triton)
    with pytest.raises(pa.InputError, match=r"must be <= 4.*lower max_batch=") as caught:
        audit(mock.url, noise(2, 4, 5))
    assert "its size" not in str(caught.value)


def in_json(handler, **arrays):
    outputs = [
        {"name": name, "datatype": "FP64" if a.dtype == float else "INT64", "data": a.tolist()}
        for name, a in arrays.items()
    ]
    handler.answer(200, {"outputs": outputs})


def test_an_older_kserve_gets_json(mock, monkeypatch):
    def infer(handler, request, values, is_binary):
        return handler.answer(422, {}) if is_binary else in_json(handler, y=values.sum((2, 3)))

    serve_as(monkeypatch, {"/v2/models/net": {"inputs": [INPUT]}} | KSERVE, infer)
    model, images = pa.load_model(mock.url), noise(2, 4, 5)
    for _ in range(2):
        np.testing.assert_allclose(model.raw(images), brightest(images), rtol=1e-5)
    assert [is_binary for _, is_binary in mock.seen] == [True, False, False]


def as_scikit_learn(has_scores=True, bias=0):
    def infer(handler, request, values, _):
        names = [output["name"] for output in request.get("outputs", ())] or ["predict"]
        if values.ndim != 2 or ("predict_proba" in names and not has_scores):
            return handler.answer(500 if values.ndim != 2 else 400, {})
        sums = values.reshape(len(values), -1, 3).sum(1) + 1e-9
        answers = (sums + np.array([bias, 0, 0])).argmax(1)[:, None]
        known = {"predict": answers, "predict_proba": sums / sums.sum(1, keepdims=True)}
        return in_json(handler, **{name: known[name] for name in names})

    return infer


@pytest.mark.parametrize(("has_scores", "kind"), [(True, "probabilities"), (False, "labels")])
def test_scikit_learn_is_asked_for_its_scores(mock, monkeypatch, has_scores, kind):
    serve_as(monkeypatch, {"/v2/models/net": {"inputs": []}}, as_scikit_learn(has_scores))
    images = noise(6, 4, 5)
    result = audit(pa.load_model(mock.url, layout="nhwc", classes=3), images, attacks="corners")
    assert result.info.output == kind
    assert [o.label for o in result.outcomes] == brightest(images).argmax(1).tolist()
    assert not mock.waits


def test_probabilities_that_do_not_decide_are_not_audited(mock, monkeypatch):
    serve_as(monkeypatch, {"/v2/models/net": {"inputs": []}}, as_scikit_learn(bias=1))
    with pytest.raises(pa.ModelError, match='say output="labels"'):
        pa.load_model(mock.url, layout="nhwc").raw(noise(30, 4, 5))


def test_retry_after_may_be_a_date(mock):
    mock.faults += [says(503, Retry_After=formatdate(time.time() + 40, usegmt=True))]
    pa.load_model(mock.url).raw(noise(1, 4, 5))
    assert 1 < mock.waits[0] <= 40


@pytest.mark.parametrize("attack", ["pixel", "square"])
def test_a_server_that_stays_dead_stops_the_run_after_one_round_of_retries(mock, attack):
    mock.faults += [None] * 14 + [lambda handler: None] * 999
    with pytest.raises(pa.ModelError, match="no answer"):
        audit(
            mock.url,
            noise(40, 4, 5) // 4 + np.uint8([150, 0, 0]),
            attacks=attack,
            allow_chance=True,
        )
    assert len(mock.waits) <= 2 * 8  # two requests are under way
