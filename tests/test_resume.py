import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import Counting, audit, constant, everything, flat, graded, long_audit, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.store.folder import sole_writer

KILLS = int(os.environ.get("PIXELAUDIT_KILLS", 3))


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.png")}


def test_a_run_that_is_killed_at_any_moment_resumes_to_the_unbroken_one(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.export", "pixelaudit.api.audit"])

    def start(folder):
        began = context.Event()
        process = context.Process(target=long_audit, args=(folder, began))
        process.start()
        assert began.wait(60)
        return process, time.monotonic()

    process, started = start(tmp_path / "whole")
    process.join()
    seconds, whole = time.monotonic() - started, pa.open_run(tmp_path / "whole")
    rng, stored = random.Random(0), []
    while len(stored) < KILLS:
        process, _ = start(folder := tmp_path / "killed")
        time.sleep(rng.uniform(0, seconds))
        process.kill()
        process.join()
        if process.exitcode == -signal.SIGKILL:
            has_run = (folder / "run.sqlite").exists()
            before = everything(pa.open_run(folder)) if has_run else []
            assert all(outcome in everything(whole) for outcome in before[:: len(before) // 9 + 1])
            assert everything(long_audit(folder)) == everything(whole)
            assert files_of(folder) == files_of(whole.folder)
            stored.append(len(before))
        shutil.rmtree(folder, ignore_errors=True)
    print(f"outcomes stored at each kill, of {len(whole.outcomes)}: {sorted(stored)}")


def test_the_same_call_again_does_no_work(tmp_path):
    model = Counting(constant)
    first = audit(model, noise(5), attacks="random:queries=100", out=tmp_path)
    seen, model.batches = model.seen, []
    again = audit(model, noise(5), attacks="random:queries=100", out=tmp_path)
    assert (seen > 500, model.seen < 20) == (True, True)
    assert everything(again) == everything(first)
    assert again.info.seconds == first.info.seconds


def test_more_images_and_attacks_cost_only_the_new_work(tmp_path):
    model, images = Counting(constant), noise(12)
    audit(model, images, attacks="random:queries=100", limit=4, out=tmp_path, allow_chance=True)
    model.batches.clear()
    grown = audit(model, images, attacks="de:queries=50", limit=6, out=tmp_path)
    assert 0 < model.seen - (2 * 100 + 6 * 50) < 30
    fresh = audit(model, images, attacks=["random:queries=100", "de:queries=50"], limit=6)
    assert everything(grown) == everything(fresh)


def test_a_larger_budget_inherits_the_stored_examples(tmp_path):
    for target in ("", ",target=all"):
        folder, net = tmp_path / f"run{len(target)}", small_cnn()
        audit(net, noise(12), attacks=f"pgd:eps=2/255{target}", out=folder)
        grown = audit(net, noise(12), attacks=f"pgd:eps=4/255{target}", out=folder)
        assert everything(grown) == everything(
            audit(net, noise(12), attacks=f"pgd:eps=2/255,4/255{target}")
        )
        assert "smaller budget" in {outcome.reason for outcome in grown.outcomes}


def save(folder, images, names):
    folder.mkdir(exist_ok=True)
    for image, name in zip(images, names, strict=True):
        Image.fromarray(image).save(folder / f"{name}.png")


def test_new_files_may_sort_before_the_old_ones(tmp_path):
    """These names give the same file names in the run, so only their places tell them apart."""
    images, data, attack = noise(6), tmp_path / "data", "pgd:eps=16/255"
    save(data, images[3:], "äöü")
    audit(small_cnn(), data, attacks=attack, out=tmp_path / "run")
    save(data, images[:3], "àáâ")
    grown = audit(small_cnn(), data, attacks=attack, out=tmp_path / "run")
    assert everything(grown) == everything(audit(small_cnn(), data, attacks=attack), digits=4)
    assert [o.examples[0].clean.tobytes() for o in grown.outcomes] == [i.tobytes() for i in images]


def nudged():
    net = small_cnn()
    with torch.no_grad():
        net[0].weight[0, 0, 0, 0] += 1e-6
    return net


def with_other_code():
    net = small_cnn()
    net[2] = torch.nn.Tanh()
    return net


def repainted():
    images = noise(4)
    images[2, 0, 0, 0] ^= 1
    return images


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"model": nudged()}, "other weights"),
        (lambda: {"model": with_other_code()}, "other scores"),
        (lambda: {"model": pa.load_model(small_cnn(), mean=0.5)}, r"mean \[0.0\] \(now \[0.5\]\)"),
        (lambda: {"model": pa.load_model(small_cnn(), size=8)}, r"size 12x12x3 \(now 8x8x3\)"),
        (lambda: {"model": pa.defended(small_cnn(), "median")}, "defences"),
        (lambda: {"images": repainted()}, "other image content, first in image 2"),
        (lambda: {"images": noise(3), "labels": [0, 1, 2]}, "image 3, which .* lacks"),
        (lambda: {"labels": [0, 1, 1, 3]}, "other labels or targets, first for image 2"),
        (lambda: {"labels": None}, r"labels given \(now predicted\)"),
        (lambda: {"seed": 1}, r"seed 0 \(now 1\)"),
        (lambda: {"precision": "auto"}, "precision"),
        (lambda: {"limit": 2}, "4 images"),
    ],
)
def test_another_job_is_refused_by_name_and_changes_nothing(tmp_path, change, named):
    job = {"model": small_cnn(), "images": noise(4), "labels": [0, 1, 2, 3], "out": tmp_path}
    audit(**job, attacks="fgsm", evaluator="dense")
    before = (tmp_path / "run.sqlite").read_bytes()
    with pytest.raises(pa.InputError, match=named):
        audit(**job | change(), attacks="fgsm", evaluator="dense")
    assert (tmp_path / "run.sqlite").read_bytes() == before


def test_a_callable_with_other_scores_is_refused(tmp_path):
    audit(constant, noise(2), attacks="random:queries=5", out=tmp_path)
    with pytest.raises(pa.InputError, match="other weights"):
        audit(lambda x: constant(x) * 1.1, noise(2), attacks="random:queries=5", out=tmp_path)


def test_a_callable_that_differs_only_on_the_stored_images_is_refused(tmp_path):
    def above(level):
        return lambda x: np.eye(2)[(x.mean((1, 2, 3)) > level).astype(int)] * 9 - 20

    audit(above(10), flat(15), attacks="random:queries=1", out=tmp_path)
    with pytest.raises(pa.InputError, match="other scores"):
        audit(above(20), flat(15), attacks="random:queries=1", out=tmp_path)


def test_pictures_that_a_power_cut_left_empty_are_made_again(tmp_path):
    first = everything(audit(small_cnn(), noise(3), attacks="pgd:eps=16/255", out=tmp_path))
    files = files_of(tmp_path)
    next(tmp_path.glob("examples/*/*.png")).write_bytes(bytes(300))
    max(tmp_path.glob("clean/*.png")).write_bytes(b"")
    assert everything(audit(small_cnn(), noise(3), attacks="pgd:eps=16/255", out=tmp_path)) == first
    assert files_of(tmp_path) == files


def test_a_run_is_read_while_it_is_written_and_has_one_writer(tmp_path):
    seen = []

    def scores(images):
        if model.seen > 5000 and not seen:
            seen.append(pa.open_run(tmp_path))
            seen.append(seen[0].summary())
            assert "Partial" in seen[0].report().read_text(encoding="utf-8")
            with pytest.raises(pa.InputError, match="another process is writing"):
                audit(constant, noise(200), attacks="random:queries=50", out=tmp_path)
        return constant(images)

    model = Counting(scores)
    assert not audit(model, noise(200), attacks="random:queries=50", out=tmp_path).summary().errors
    live, then = seen
    assert then.is_partial
    assert 0 < then.images < 200
    assert (live.summary().images, live.summary().is_partial) == (200, False)
    assert "Partial" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_slower_of_two_new_runs_is_refused(tmp_path):
    with sole_writer(tmp_path), pytest.raises(pa.InputError, match="another process"):
        audit(constant, noise(1), out=tmp_path)


STOPPING = """
import os, signal
import numpy as np

def model():
    seen = [0]
    def scores(images):
        seen[0] += len(images)
        if seen[0] > 5000 and "STOP_WITH" in os.environ:
            # A shell makes its background jobs ignore Ctrl-C.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.raise_signal(signal.Signals[os.environ.pop("STOP_WITH")])
        return np.stack([np.full(len(images), 254.5), images.min((1, 2, 3))], 1)
    return scores
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_stop_leaves_a_partial_report(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOP_WITH", name)
    Path("m.py").write_text(STOPPING)
    np.save("x.npy", noise(200))
    command = ["run", "m.py:model", "x.npy", "-a", "random:queries=50", "--out", "r"]
    assert main(command) == 130
    output = capsys.readouterr()
    assert "Partial: this run is unfinished, with 76 of 200" in output.out
    assert "The same command with --out r goes on" in output.err
    assert "Partial" in Path("r/report.html").read_text(encoding="utf-8")
    assert main(["report", "r", "--fail-under", "1%"]) == 1
    assert main(command) == 0
    assert "Resuming: 76 of 200 outcomes" in capsys.readouterr().err
    assert len(pa.open_run("r").outcomes) == 200


def test_the_stored_run_of_this_format_is_resumed(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored/format-3", tmp_path / "run")
    grown = audit(*graded(), attacks="pixel:pixels=3", out=folder)
    assert [attack.success.count for attack in grown.summary().attacks] == [1, 4, 4]


def test_a_run_of_an_older_format_is_not_resumed(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored/format-2", tmp_path / "run")
    with pytest.raises(pa.InputError, match="read but not resumed"):
        audit(constant, noise(1), out=folder)
