import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from toys import audit, facts, noise, small_cnn

import pixelaudit as pa
from pixelaudit.api import demo
from pixelaudit.cli.main import main

MODELS = """
from torch import nn
from toys import small_cnn

print("loading")

def cnn():
    return small_cnn()

def fixed():
    return nn.Sequential(nn.Flatten(), nn.Linear(12 * 12 * 3, 4))

def broken():
    raise RuntimeError("two\\nlines")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(MODELS)
    np.savez("data.npz", images=noise(6))
    Path("empty").mkdir()
    Image.fromarray(noise(1)[0]).save("one.png")


def test_run_matches_the_python_call_and_prints_one_json_object(capsys):
    command = "run net.py:cnn data.npz -a pixel -a de:generations=1 --mean .1,.1,.1"
    command += " --seed 4 --limit 5 --device cpu"
    assert main([*command.split(), "--out", "run", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    model = pa.load_model(small_cnn(), mean=0.1)
    expected = audit(model, noise(6), attacks=["pixel", "de:generations=1"], seed=4, limit=5)
    assert facts(pa.open_run("run").outcomes) == facts(expected.outcomes)
    assert printed["attacks"] == expected.summary().as_dict()["attacks"]
    assert Path(printed["report"]).is_file()


def test_run_ends_with_a_table_and_takes_a_new_folder_each_time(capsys):
    assert [main(["run", "net.py:cnn", "one.png"]) for _ in range(2)] == [0, 0]
    output = capsys.readouterr()
    assert "Input: 12x12 RGB, scaled to 0..1. Scores: logits for 4 classes" in output.err
    assert re.search(r"cascade:eps=1/255.*at most [\d,]+ queries", output.err)
    for row in ("Fooled, of those attacked", "1 pixel", "5 pixels", "L-inf 8/255", "L2 0.5"):
        assert row in output.out
    assert len(list(Path().glob("runs/*/report.html"))) == 2


def test_an_unreadable_image_gives_status_3(capsys):
    Path("zero.png").touch()
    assert main(["run", "net.py:cnn", "."]) == 3
    assert "error in zero.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run net.py:cnn missing.npz", "missing.npz does not exist"),
        ("run missing.py:cnn data.npz", "missing.py does not exist"),
        ("run net.py:cnn data.npz --weights missing.pt", "missing.pt does not exist"),
        ("run net.py:cnn data.npz --classes missing.txt", "missing.txt"),
        ("run net.py:cn data.npz", "it defines: cnn, fixed, broken"),
        ("run net.py data.npz", "net.py:FUNCTION"),
        ("run net.py:broken data.npz", "two lines"),
        ("run resnet18 data.npz", "file.py:factory, timm:NAME"),
        ("run net.py:cnn empty", "holds no images"),
        ("run net.py:cnn net.py", "not a readable image"),
        ("run net.py:fixed data.npz --size 9x9", "fails on 9x9"),
        ("run net.py:cnn data.npz --size big", "such as 32x32"),
        ("run net.py:cnn data.npz --mean a,b", "takes numbers"),
        ("run net.py:cnn data.npz -a pixle", "did you mean 'pixel'"),
        ("run net.py:cnn data.npz -a pixel:eps=3", "no option 'eps'"),
        ("run net.py:cnn data.npz -a pixel:pixels=0", "pixels=0"),
        ("run net.py:cnn data.npz -a pixel:pixels=145", "more pixels than"),
        ("run net.py:cnn data.npz -a pixel:3", "give each option once"),
        ("run net.py:cnn data.npz -a de:stop=soon", "'label', 'confidence' or 'never'"),
        ("run net.py:cnn data.npz -a pixel:target=4", "no class 4"),
        ("run net.py:cnn data.npz --limit 0", "limit must be"),
        ("run net.py:cnn data.npz --precision half", "auto, float32"),
        ("run net.py:cnn data.npz --colour", "--colour"),
        ("run net.py:cnn", "Missing argument"),
        ("run net.py:cnn data.npz --out one.png", "choose another"),
        ("run net.py:cnn data.npz --out one.png/run", "not a folder that can be written to"),
        ("map net.py:cnn data.npz", "holds 6"),
        ("run net.py:cnn data.npz -a pgd:eps=8", "did you mean 8/255"),
        ("run net.py:cnn data.npz -a pgd:eps=0,03", "eps=0"),
        ("transfer empty net.py:cnn", "not a run"),
        ("report empty", "not a run"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(command, message, capsys):
    before = set(Path().iterdir())
    assert main(command.split()) == 2
    output = capsys.readouterr()
    [line] = [line for line in output.err.splitlines() if line != "loading"]
    assert message in line
    assert not output.out
    assert set(Path().iterdir()) - {Path("__pycache__")} == before


def test_map(capsys):
    assert main(["map", "net.py:cnn", "one.png", "--out", "map", "--json", "--device", "cpu"]) == 0
    expected = pa.pixel_map(small_cnn(), "one.png").as_dict()
    assert json.loads(capsys.readouterr().out) == {"picture": str(Path("map/map.png")), **expected}


def test_demo_audits_the_photographs(monkeypatch, capsys):
    monkeypatch.setattr(demo, "load_model", lambda name: pa.load_model(small_cnn(), size=12))
    assert main(["demo", "--out", "run"]) == 0
    outcomes = pa.open_run("run").outcomes
    assert [outcome.name for outcome in outcomes] == ["cat", "coffee", "motorcycle"]
    assert "1 pixel" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["report", "run"]])
def test_help_and_report_do_not_import_torch(arguments):
    audit(small_cnn(), noise(2), out="run")
    code = "import sys; from pixelaudit.cli.main import main"
    code += f"; assert main({arguments}) == 0; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
