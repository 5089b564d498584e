"""A real cluster on the loopback: a head, and two workers with one CPU each."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import requests
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import audit, constant, everything, long_audit, noise, small_cnn

import pixelaudit as pa
from pixelaudit.core.outcome import Outcome, Sample, Status
from pixelaudit.engine.cluster.in_flight import InFlight
from pixelaudit.engine.cluster.session import private_cluster
from pixelaudit.engine.subjects import Item
from pixelaudit.store.writer import RunWriter


@pytest.fixture
def cluster():
    with private_cluster():
        from ray.cluster_utils import Cluster

        small = {"object_store_memory": 80 * 2**20}
        nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
        try:
            workers = [nodes.add_node(num_cpus=1, **small) for _ in range(2)]
            assert nodes.address.startswith("127.0.0.1:")
            yield nodes, workers
        finally:
            nodes.shutdown()


def test_a_cluster_gives_the_local_outcomes_though_a_worker_is_killed(cluster, monkeypatch):
    (nodes, workers), add, added = cluster, RunWriter.add, []
    local = everything(long_audit(images=120))

    def kill_one_midway(writer, outcomes, *rest, **info):
        added.extend(o for o in outcomes if "round" not in o.details)  # later rounds replace them
        if len(added) > len(local) / 2 and len(workers) == 2:
            nodes.remove_node(workers.pop(), allow_graceful=False)
        add(writer, outcomes, *rest, **info)

    monkeypatch.setattr(RunWriter, "add", kill_one_midway)
    assert everything(long_audit(images=120, ray=nodes.address)) == local
    assert (len(added), len(workers)) == (len(local), 1)


OWN_FILES = {
    "helper.py": "def brightness(images):\n    return images.max(axis=(1, 2, 3)) / 255\n",
    "m.py": """
import os
import numpy as np
from helper import brightness

def model():
    def scores(images):
        for name in ("m.py", "helper.py"):  # so that no worker can read them
            if os.path.exists(name):
                os.remove(name)
        return np.stack([np.full(len(images), 0.9), brightness(images)], 1) * 5 - 9
    return scores

def judge(file):
    import io, PIL.Image
    return int(brightness(np.array(PIL.Image.open(io.BytesIO(file)))[None])[0] > 0.9)
""",
}


def test_the_command_starts_its_own_cluster_and_ships_the_users_code(tmp_path):
    for name, code in OWN_FILES.items():
        (tmp_path / name).write_text(code)
    np.save(tmp_path / "x.npy", noise(8) // 2)
    command = "run m.py:model x.npy -a pixel --ray local --workers 1 --json --fail-under 1%"
    command += " -a square:eps=128/255,file=png --judge m.py:judge"
    done = subprocess.run(
        [sys.executable, "-m", "pixelaudit", *command.split()],
        cwd=tmp_path, capture_output=True, text=True, timeout=200,
    )  # fmt: skip
    assert (done.returncode, "failed: accuracy" in done.stderr) == (1, True), done.stderr
    assert [attack["fooled"] for attack in json.loads(done.stdout)["attacks"]] == [8, 8]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_a_model_from_a_file_travels_as_its_bytes(tmp_path, name):
    from pixelaudit.engine.cluster.parcel import pack, unpack
    from pixelaudit.engine.plan import Config

    path, images, example = tmp_path / name, noise(3), (torch.zeros(1, 3, 12, 12),)
    if name == "m.onnx":
        torch.onnx.export(small_cnn(), example, path, dynamo=False)
    else:
        torch.export.save(torch.export.export(small_cnn(), example), path)
    model = pa.load_model(path, trust=True).calibrated(images[0])
    parcel = pack(Config(model, images[0], []))
    path.unlink()
    assert np.array_equal(unpack(parcel, "cpu").model.logits(images), model.logits(images))


@pytest.mark.parametrize(
    ("options", "problem"),
    [({"workers": 2}, "ray="), ({"ray": "nonsense"}, "HOST:PORT"), ({"ray": True}, "address")],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, problem):
    with pytest.raises(pa.InputError, match=problem):
        audit(constant, noise(1), out=tmp_path / "run", **options)
    assert not Path(tmp_path / "run").exists()


@given(st.randoms(use_true_random=False), st.sets(st.integers(0, 23), max_size=3))
def test_each_outcome_comes_once_and_only_deadly_images_fail(rng, deadly):
    items = [Item(Sample(index, str(index)), None) for index in range(24)]
    in_flight = InFlight(iter([items[start : start + 8] for start in (0, 8, 16)]), ["a", "b"])
    held, outcomes, bad_luck = {0: [], 1: [], 2: []}, [], 1
    for step in range(100_000):
        if in_flight.is_empty:
            break
        worker = step % 3
        shard = [] if held[worker] else in_flight.assign(worker) or []
        held[worker] += [(item.sample, a) for item in shard for a in "ab" if a not in item.done]
        if not held[worker]:
            continue
        sample, attack = held[worker].pop(rng.randrange(len(held[worker])))
        if sample.index in deadly or (bad_luck and rng.random() < 0.1):
            bad_luck -= sample.index not in deadly
            outcomes += in_flight.reassign(worker)
            held[worker] = []
        else:
            outcomes.append(Outcome(sample, attack, Status.NOT_FOUND))
            in_flight.note_finished(worker, outcomes[-1:])
    assert sorted((o.index, o.attack) for o in outcomes) == [
        (i, a) for i in range(24) for a in "ab"
    ]
    failed = {outcome.index for outcome in outcomes if outcome.status == "error"}
    assert deadly <= failed
    assert len(failed - deadly) <= 1 - bad_luck


def test_ray_s_requests_to_other_hosts_fail_before_they_are_sent(monkeypatch):
    def must_not_connect(*args, **options):
        raise AssertionError("a connection was attempted")

    monkeypatch.setenv("NO_PROXY", "*")
    with private_cluster(), monkeypatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", must_not_connect)
        with pytest.raises(requests.exceptions.InvalidProxyURL):
            requests.get("http://host.invalid/", timeout=1)
    assert os.environ.get("http_proxy") != "http://"
