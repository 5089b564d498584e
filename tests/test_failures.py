import errno
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import Counting, audit, everything, noise, small_cnn, sturdy

import pixelaudit as pa
from pixelaudit.graph.network import ConeNetwork
from pixelaudit.oracle import failures


class Touchy(torch.nn.Module):
    """Raises if `dislikes` says so of a batch, which it gets in grey levels."""

    def __init__(self, dislikes, error):
        super().__init__()
        self.net, self.dislikes, self.error = small_cnn(), dislikes, error

    def forward(self, x):
        if self.dislikes(x.detach() * 255):
            raise self.error
        return self.net(x)


def near(image, changed_only):
    mark = torch.from_numpy(image).permute(2, 0, 1)

    def dislikes(batch):
        gaps = (batch - mark).abs().mean((1, 2, 3))
        return bool(((gaps < 10) & (gaps > 0.01 if changed_only else True)).any())

    return dislikes


@pytest.mark.parametrize("changed_only", [False, True])
@pytest.mark.parametrize("attack", ["pixel:queries=60", "pixel-grad:queries=60", "pgd", "square"])
def test_an_exception_costs_one_image_and_a_resume_retries_it(tmp_path, attack, changed_only):
    images = noise(9)
    model = Touchy(near(images[5], changed_only), ValueError("no"))
    job = {"attacks": attack, "evaluator": "dense"}
    broken = audit(model, images, out=tmp_path, **job)
    errors = [(o.index, o.reason) for o in broken.outcomes if o.status == "error"]
    assert errors == [(5, "the model failed: ValueError: no")]
    model.dislikes = lambda batch: False
    whole = everything(audit(model, images, **job), digits=4)
    assert everything(broken)[:5] + everything(broken)[6:] == whole[:5] + whole[6:]
    assert everything(audit(model, images, out=tmp_path, **job)) == whole


def test_an_unreadable_image_is_retried_once_it_is_mended(tmp_path):
    data, images = tmp_path / "data", noise(3)
    data.mkdir()
    for name, image in zip("abc", images, strict=True):
        Image.fromarray(image).save(data / f"{name}.png")
    whole = (data / "b.png").read_bytes()
    (data / "b.png").write_bytes(whole[:60])
    assert audit(small_cnn(), data, attacks="fgsm", out=tmp_path / "r").summary().errors == 1
    (data / "b.png").write_bytes(whole)
    mended = audit(small_cnn(), data, attacks="fgsm", out=tmp_path / "r")
    assert everything(mended) == everything(audit(small_cnn(), data, attacks="fgsm"))


def test_a_model_that_stays_down_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(failures, "_SECONDS_BETWEEN_CHECKS", 0)
    model = Counting(lambda images: sturdy(images) if model.seen < 4500 else 1 / 0)
    with pytest.raises(pa.ModelError, match="ZeroDivisionError"):
        audit(model, noise(200), attacks="random:queries=50", out=tmp_path)
    partial = pa.open_run(tmp_path)
    assert [outcome.status for outcome in partial.outcomes] == ["not_found"] * 76
    assert "unfinished, with 76 of 200" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("attack", ["pixel:queries=60", "pgd"])
@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
    ],
)
def test_running_out_of_memory_shrinks_the_batch(caplog, attack, error):
    small = audit(Touchy(lambda x: len(x) > 6, error), noise(20), attacks=attack, evaluator="dense")
    ample = audit(Touchy(lambda x: False, error), noise(20), attacks=attack, evaluator="dense")
    assert everything(small) == everything(ample, digits=4)
    assert 1 <= caplog.text.count("Out of memory with a batch of") <= 8


def test_the_cone_shrinks_its_batch_too(monkeypatch, caplog):
    ample = audit(small_cnn(), noise(20), attacks="pixel:pixels=2,queries=200", evaluator="cone")
    score = ConeNetwork.score

    def cramped(self, batch, colours):
        if len(colours) > 40:
            raise MemoryError
        return score(self, batch, colours)

    monkeypatch.setattr(ConeNetwork, "score", cramped)
    small = audit(small_cnn(), noise(20), attacks="pixel:pixels=2,queries=200", evaluator="cone")
    assert everything(small) == everything(ample, digits=4)
    assert "Out of memory" in caplog.text


def test_a_full_disk_leaves_a_run_that_opens_and_resumes(tmp_path, monkeypatch):
    write, room = Path.write_bytes, [40]

    def until_full(path, content):
        room[0] -= 1
        write(path, content if room[0] > 0 else content[:9])
        if room[0] <= 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    job = {"model": small_cnn(), "images": noise(40), "attacks": "pgd:eps=16/255", "batch_size": 4}
    with monkeypatch.context() as full:
        full.setattr(Path, "write_bytes", until_full)
        with pytest.raises(pa.InputError, match=r"No space left.*same command goes on"):
            audit(**job, out=tmp_path)
    whole, stored = everything(audit(**job)), everything(pa.open_run(tmp_path))
    assert stored == whole[: len(stored)] != []
    assert everything(audit(**job, out=tmp_path)) == whole
    assert all(np.array(Image.open(path)).size for path in tmp_path.rglob("*.png"))
