"""Runs the manual's examples, with small stand-ins for the files and hub models that they name."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from PIL import Image
from safetensors.torch import save_file
from toys import audit, noise

import pixelaudit as pa
from pixelaudit.cli.main import app, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STAND_INS = {r"timm:\S+|zoo:nin": "net.py:trained", r"\bcifar10\b": "photos"}
STAND_INS[r"(-a cascade\S+file=jpeg)"] = r"\1,queries=6"
# These need a download, a cluster or many minutes. Other tests run them small.
ONLY_PARSED = {"demo", "train", "reproduce", "--ray"}
TRAINED = """
from safetensors.torch import load_file
def trained():
    net = build()
    net.load_state_dict(load_file("net.safetensors"))
    return net
nin = resnet20 = trained
"""
INSPECTOR = """
import torch
class build(torch.nn.Module):
    def forward(self, x):
        return 20 * x.mean((2, 3))[:, :2] - 10
"""


def blocks(page):
    return re.findall(r"```(\w*)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def write_parts():
    """Red stands for a scratch, and green for a dent."""
    Path("inspector.py").write_text(INSPECTOR)
    Path("parts").mkdir()
    table = next(text for _, text in blocks(ROOT / "docs/service.md") if "file,scratch" in text)
    Path("parts/labels.csv").write_text(table)
    for name, *marks in (row.split(",") for row in table.split()[1:]):
        Image.new("RGB", (8, 8), (*(250 * int(mark) for mark in marks), 0)).save(f"parts/{name}")


@pytest.fixture
def names(tmp_path, monkeypatch):
    """The manual's own network, which tells red images from blue ones."""
    monkeypatch.chdir(tmp_path)
    code = blocks(ROOT / "docs/your-model.md")[0][1]
    Path("net.py").write_text(code + TRAINED)
    Path("serve.py").write_text(
        next(t for _, t in blocks(ROOT / "docs/service.md") if "# serve" in t)
    )
    monkeypatch.syspath_prepend(tmp_path)
    write_parts()
    exec(code, own := {})
    torch.manual_seed(0)
    net = own["build"]()
    with torch.no_grad():
        net[0].weight[:2] = 0
        net[0].weight[0, 0, 1, 1] = net[0].weight[1, 2, 1, 1] = 1
        net[0].bias[:2], net[-1].bias[:] = 3, 0
        net[-1].weight.copy_(torch.eye(2, 8))
    save_file(net.state_dict(), "net.safetensors")
    images, labels = noise(20, 8, 8) // 32 + 100, np.arange(20) % 2
    images[labels == 0, ..., 0] += np.arange(2, 102, 10, dtype="u1")[:, None, None]
    images[labels == 1, ..., 2] += np.arange(2, 102, 10, dtype="u1")[:, None, None]
    images[..., 0] += 5
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        for folder in (f"photos/{('cat', 'dog')[label]}", "clean", "adversarial"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image + (folder == "adversarial")).save(f"{folder}/{index}.png")
    np.save("x.npy", images), np.save("x_adv.npy", images + 1)
    Image.fromarray(images[0]).save("cat.png")
    model = pa.load_model("net.py:trained")
    audit(model, "photos", attacks=["pixel:queries=99", "pgd"], out="runs/mine")
    given = {"images": images, "labels": labels, "clean_images": images, "new_images": images}
    return {"pa": pa, "net": net, **given}


def parse(words):
    command, context = typer.main.get_command(app), None
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command.make_context("pixelaudit", words, context)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.stem)
def test_the_examples_run(page, names):
    for language, text in blocks(page):
        if language == "python":
            exec(text, names)
        for line in re.findall("^pixelaudit (.*)", text.replace("\\\n", " "), re.MULTILINE):
            if ONLY_PARSED & set(words := shlex.split(line, comments=True)):
                assert parse(words).params
                continue
            for pattern, stand_in in STAND_INS.items():
                line = re.sub(pattern, stand_in, line)
            line = re.sub(r"--limit \d{3}", "--limit 4", line)
            is_long = line.startswith("defend") or (line.startswith("run") and " -a " not in line)
            line += " --limit 2" if is_long and "--limit" not in line else ""
            if "--weights" not in line:
                line = line.replace("net.py:build", "net.py:trained")
            assert main(shlex.split(line, comments=True)) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.is_file()
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_each_attack_in_the_table_of_other_tools_parses():
    rows = re.findall(r"\| ([^|]*) \|$", (ROOT / "docs/migrating.md").read_text(), re.MULTILINE)
    texts = [text for row in rows for text in re.findall(r"`([\w-]+:[^`]+)`", row)]
    assert len([pa.attacks.parse(text) for text in texts]) >= 8
