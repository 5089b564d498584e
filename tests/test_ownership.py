"""What a run may touch, what it recognises, what it passes on, and how a command ends."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import audit, everything, flat, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.report.privacy import without_places

NET = """
import torch
from toys import small_cnn
from steps import prepare

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = small_cnn()

    def forward(self, x):
        return self.inner(prepare(x))
"""
# The edit changes no score, so only the code can show it.
STEPS = {"plain": "def prepare(x): return x", "masked": "def prepare(x): return x.clone()"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("net.py").write_text(NET)
    Path("steps.py").write_text(STEPS["plain"])
    np.save("x.npy", noise(4))
    yield ["run", "net.py:Net", "x.npy", "-a", "fgsm", "--out", "run"]
    sys.modules.pop("steps", None)


@pytest.mark.parametrize(
    ("file", "text"),
    [("net.py", NET.replace("prepare(x)", "prepare(x) * 1")), ("steps.py", STEPS["masked"])],
)
def test_a_resume_after_the_code_was_edited_is_refused_by_name(project, file, text, capsys):
    assert main(project) == 0
    Path("net.py").write_text(f"# A comment changes nothing.\n{NET}")
    assert main(project) == 0
    Path(file).write_text(text)
    del sys.modules["steps"]
    assert main(project) == 2
    assert "was begun with other code in" in capsys.readouterr().err


def test_edited_code_is_seen_in_a_model_that_is_given_in_memory(tmp_path):
    def build(step):
        exec(NET.replace("from steps import prepare", STEPS[step]), names := {"__name__": "cell"})
        return names["Net"]()

    for _ in range(2):
        audit(build("plain"), noise(2), attacks="fgsm", out=tmp_path)
    with pytest.raises(pa.InputError, match="other code in prepare"):
        audit(build("masked"), noise(2), attacks="fgsm", out=tmp_path)


@pytest.mark.parametrize("other", [lambda w: -w, lambda w: w * 1.001, lambda w: (-w).tolist()])
def test_a_random_callable_with_other_weights_is_refused(other, tmp_path):
    rng = np.random.default_rng(0)

    def noisy(weights):
        return lambda x: (x.mean((1, 2)) - 127) @ weights + rng.normal(size=(len(x), 3))

    weights, job = rng.normal(size=(3, 3)), {"attacks": "random:queries=2", "out": tmp_path}
    for _ in range(2):
        audit(noisy(weights.copy()), noise(6), **job)
    with pytest.raises(pa.InputError, match="other weights"):
        audit(noisy(other(weights)), noise(6), **job)


def test_a_resume_never_removes_or_replaces_a_file_of_the_user_s(tmp_path):
    job = {"model": small_cnn(), "images": noise(6), "attacks": "pgd:eps=32/255"}
    whole = audit(**job)
    audit(**job, limit=2, out=tmp_path)
    example = next(tmp_path.glob("examples/*/*.png"))
    own = [example.with_name(f"{example.stem} copy.png"), tmp_path / "clean/20270104_board.png"]
    # These are the very names that the rest of the run would take.
    own += [tmp_path / o.examples[0].path for o in whole.outcomes]
    own = [path for path in own if not path.exists()]
    for path in own:
        shutil.copy(example, path)
    assert everything(audit(**job, out=tmp_path)) == everything(whole, digits=4)
    assert [path.read_bytes() for path in own] == [example.read_bytes()] * 6


def test_a_resume_without_class_names_keeps_them(project):
    assert main([*project, "--classes", "ant,bee,cat,dog"]) == 0
    assert main([*project, "-a", "pgd:target=bee"]) == 0
    audit(
        pa.load_model("net.py:Net").backend.module,
        noise(4),
        attacks="fgsm",
        out="run",
        precision="auto",
    )
    info = pa.open_run("run").info
    assert info.class_names == info.arguments["model"]["classes"] == ["ant", "bee", "cat", "dog"]
    assert info.model_source["source"].endswith("net.py:Net")


def test_transfer_keeps_two_models_that_agree_on_synthetic_images():
    def above(level):
        return lambda x: np.eye(2)[(x.mean((1, 2, 3)) > level).astype(int)] * 9 - 20

    run = audit(above(20), flat(20), attacks="square:stop=never,queries=99")
    for level in (20, 30, 20):
        pa.transfer(run, above(level), progress=False)
    kept = json.loads((run.folder / "transfer.json").read_text())
    assert sorted(pair["transfer"]["total"] for pair in kept) == [1, 1]


def test_comparisons_with_two_runs_of_one_name_are_both_kept(tmp_path):
    runs = [
        audit(
            small_cnn(seed=seed), noise(4), attacks="fgsm:eps=1/255", out=tmp_path / f"{seed}/run"
        )
        for seed in range(3)
    ]
    for other in (0, 1, 0):
        pa.compare(runs[other], runs[2])
    assert len(json.loads((runs[2].folder / "comparisons.json").read_text())) == 2


def test_the_page_has_base_names_and_control_characters_are_escaped(tmp_path, capsys):
    home = tmp_path / "Client Acme"
    (data := home / "secret line" / "photos").mkdir(parents=True)
    (home / "net.py").write_text("from toys import small_cnn as build")
    torch.save(small_cnn().state_dict(), home / "w.pt")
    for index, image in enumerate(noise(3)):
        Image.fromarray(image).save(data / f"{index}\x1b[2J\u202e.png")
    (data / "broken\x1b]0;x\x07.png").write_bytes(b"junk")
    model, run = [f"{home}/net.py:build", "--weights", f"{home}/w.pt"], str(home / "run")
    assert main(["run", *model, str(data), "-a", "pgd", "--out", run]) == 3
    assert main(["transfer", run, *model]) == 0
    assert main(["compare", run, run]) == 0
    page, said = Path(run, "report.html").read_text(encoding="utf-8"), "".join(capsys.readouterr())
    assert not any(word in page for word in ("Acme", "Client", "secret", tmp_path.name))
    assert "pixelaudit run &#39;net.py:build&#39; &#39;photos&#39;" in page
    assert not any(mark in page + said for mark in "\x1b\x07\u202e")
    assert "broken\\x1b]0;x\\x07.png" in said


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cannot read '/home/a b/x.png' (bad)", "cannot read 'x.png' (bad)"),
        ("hf:/models/private/vit and ~/data/set", "hf:vit and set"),
        ("../../a/net.py:build", "net.py:build"),
        (r"C:\Users\me\net.onnx", "net.onnx"),
        ("at https://host/key123/v2/models/net/infer now", "at net now"),
        ("pgd:eps=8/255 on cat/1.png, 3/4 = 75% and / or hf:google/vit", None),
    ],
)
def test_only_places_are_cut_from_a_page(text, shown):
    assert without_places(text, []) == (shown or text)


def test_an_example_of_another_size_is_named(project, capsys):
    assert main(project) == 0
    for path in Path("run").glob("examples/*/*.png"):
        Image.fromarray(noise(1, 5, 5)[0]).save(path)
    assert main(["report", "run"]) == 0
    for command in (["inspect", "run"], ["transfer", "run", "net.py:Net"], ["defend", "run"]):
        assert main(command) == 2
        assert "is not the 12x12x3 picture" in capsys.readouterr().err


def test_an_internal_error_has_a_status_of_its_own(project, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("pixelaudit.api.audit.parse_attacks", lambda _: [][0])
    assert main(project) == 4
    [line] = capsys.readouterr().err.splitlines()
    assert "Please report it" in line
    assert "IndexError" in Path(line.split()[-1]).read_text()


def test_a_model_that_exits_does_not_look_like_a_missed_gate(project):
    Path("steps.py").write_text("def prepare(x): raise SystemExit(1)")
    assert main(project) == 3


def test_neither_a_narrow_encoding_nor_a_closed_pipe_looks_like_a_missed_gate(tmp_path):
    model = pa.load_model(small_cnn(), classes=["猫", "犬", "鳥", "馬"])
    audit(model, noise(4), attacks="fgsm:target=猫", out=tmp_path)
    command = [sys.executable, "-m", "pixelaudit", "report", tmp_path]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"targeted at \\u732b" in done.stdout
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
