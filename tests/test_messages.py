"""A refusal names the real cause, in the caller's terms. A sound run warns of nothing."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import rich.console
import torch
from architectures import Apply
from toys import audit, noise, small_cnn

import pixelaudit as pa
from pixelaudit.core.messages import on_the_command_line
from pixelaudit.report import progress


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors", "w.onnx", "w.h5", "w.tflite"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n<!DOCTYPE html><html>", "is a web page"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0", "is a Git LFS pointer"),
        ("", "is empty"),
    ],
)
def test_a_failed_download_is_named(name, content, cause, tmp_path):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(pa.InputError, match=cause):
        pa.load_model(path)
    with pytest.raises(pa.InputError, match=cause):
        pa.load_model(small_cnn(), weights=path)


def test_a_module_inside_a_lambda():
    net = small_cnn()
    with pytest.raises(pa.InputError, match=r"^<lambda> is a plain callable.*give the module"):
        audit(lambda x: net(x), noise(2))


@pytest.mark.parametrize(
    "detect",
    [
        lambda x: [{"boxes": torch.ones(2, 4), "scores": torch.ones(2)} for _ in x],
        lambda x: {"logits": x[:, 0], "pred_boxes": x[:, 0, :, :4]},
        lambda x: (x[:, 0, :, :4], x[:, 0, 0]),
        lambda x: x.flatten(2),
    ],
    ids=["torchvision", "DETR", "SSD", "YOLO"],
)
def test_an_object_detector_is_named(detect):
    with pytest.raises(pa.InputError, match=r"object detector.*give a classifier"):
        audit(Apply("", detect), noise(2))


@pytest.mark.parametrize(
    "text",
    [
        "the cause. " + "advice " * 900,
        "Traceback: " + "frame " * 900 + "the cause",
        f"in {dict.fromkeys(map(str, range(900)))}: \x1b[1mthe cause\x1b[0m. " + "advice " * 900,
    ],
    ids=["first", "last", "after a dump"],
)
def test_a_long_error_keeps_its_cause(text):
    def fails(images):
        raise RuntimeError(text)

    with pytest.raises(pa.InputError, match="the cause") as caught:
        audit(fails, noise(1))
    assert len(str(caught.value)) < 1100


@pytest.mark.parametrize(
    ("written", "in_python", "in_the_command"),
    [
        ("say --output labels (output=)", 'say output="labels"', "say --output labels"),
        ("add --trust if it is yours", "add trust=True if it is yours", None),
        ("its depth (--bits) or --window 0,1", "its depth (bits=) or window=(0, 1)", None),
        ("a--b.png needs --scale 255.", "a--b.png needs scale=255.", None),
    ],
)
def test_python_callers_are_told_of_arguments(written, in_python, in_the_command):
    assert str(pa.InputError(written)) == in_python
    with on_the_command_line():
        assert str(pa.InputError(written)) == (in_the_command or written)


def test_an_audit_warns_of_nothing(tmp_path):
    np.save(tmp_path / "x.npy", noise(2, 32, 32))
    code = """
import gc, pixelaudit as pa
kept = pa.audit("zoo:nin", "x.npy", attacks=["pixel:queries=20", "pgd:steps=2"])
kept.to_frame(), kept.report(), str(kept)
pa.audit(lambda x: x.mean((1, 2)), "x.npy", attacks="corners", progress=False)
gc.collect()
"""
    command = [sys.executable, "-W", "error", "-c", code]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr


def test_jupyter_without_ipywidgets_gets_lines_of_progress(monkeypatch):
    shown = []
    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    monkeypatch.setattr("rich.jupyter.display", lambda segments, text: shown.append(text))
    monkeypatch.setattr(progress, "find_spec", lambda name: None)
    with warnings.catch_warnings(action="error"), progress.ProgressDisplay(2, True) as display:
        display.advance(2)
    assert "2/2 done" in "".join(shown)
