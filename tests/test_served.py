"""A served model: against a real MLServer, and against a mock for what servers do wrong."""

import base64
import json
import os
import socket
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np
import pytest
from toys import audit, facts, noise

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.models import http_client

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
    once = http_client.Client._once

    def with_a_restart(client, *request):
        calls.append(request[0])
        if len(calls) == 12:
            server.stop()
            server.start()
        return once(client, *request)

    server.start()
    try:
        server.wait_until_ready()
        monkeypatch.setattr(http_client.Client, "_once", with_a_restart)
        result = audit(pa.load_model(f"{server.url}/infer", retries=12), images, attacks="corners")
        with pytest.raises(pa.InputError, match="HTTP 404"):
            pa.load_model(f"{server.url}2")
    finally:
        server.stop()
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
    monkeypatch.setattr(http_client.time, "sleep", server.waits.append)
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
    assert mock.waits == pytest.approx([0, 100, 100, 100], abs=10)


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
        http_client.Client(httpx.URL("http://model.invalid"), http_client.Wanted())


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
    assert (
        main(["run", url, str(tmp_path / "x.npy"), "--allow-chance", "--out", f"{tmp_path}/r"]) == 3
    )
    kept = "".join(capsys.readouterr()).encode()
    kept += b"".join((tmp_path / "r" / name).read_bytes() for name in ("run.sqlite", "report.html"))
    assert b"***" in kept
    assert not any(piece in kept for piece in (b"s3cr", b"OURS", b"k3y", b"VG9rZW4", b"127.0.0.1"))
