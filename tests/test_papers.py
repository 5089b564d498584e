"""Both reproductions at their tiny size, on small networks."""

import json

import numpy as np
import pytest
import torch
from toys import Linear, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.core.spaces import SPACES
from pixelaudit.papers import estimates
from pixelaudit.papers.forensics.faulty import clipped_steps


def table(found, title):
    [grid] = [section for section in found.sections if section.title.startswith(title)]
    return [dict(zip(grid.headings, row, strict=True)) for row in grid.rows]


def labelled(net, count=6):
    images = noise(count)
    images[:, 0, 0], images[:, 0, 1] = 0, 255
    images[:, 1, :6], images[:, 1, 6:] = 0, 255
    return images, pa.load_model(net).logits(images).argmax(1)


def test_the_one_pixel_paper(tmp_path):
    net = small_cnn(classes=10)
    np.savez(tmp_path / "x.npz", **dict(zip(("images", "labels"), labelled(net), strict=True)))
    data, out = tmp_path / "x.npz", tmp_path / "out"
    job = {"kaggle": noise(3, seed=1), "imagenet": data, "alexnet": net, "networks": {"nin": net}}
    found = pa.reproduce_one_pixel(data, **job, out=out, size="tiny", progress=False)

    success = table(found, "Untargeted success")
    assert [(row["Data"], row["Pixels"], row["Paper"]) for row in success] == [
        ("CIFAR-10", "1", "35.2%"), ("CIFAR-10", "3", "-"), ("CIFAR-10", "5", "-"),
        ("Kaggle", "1", "71.66%"), ("Kaggle", "5", "86.34%"), ("ImageNet", "1", "16.04%"),
    ]  # fmt: skip
    stored = pa.open_run(out / "cifar-10/nin/pixel-5").summary().attacks[0].success
    assert success[2]["pixel"].startswith(f"{stored.value:.1%} (")
    assert all("stand-in" in row[0] for section in found.sections for row in section.rows)
    assert found.page.read_text(encoding="utf-8").count("<svg") == 6
    with pytest.raises(pa.InputError, match=r"size tiny \(now default\)"):
        pa.reproduce_one_pixel(data, **job, out=out)
    with pytest.raises(pa.InputError, match="no labels"):
        pa.reproduce_one_pixel(noise(2), **job, out=out, size="tiny")


def test_the_forensics_paper_has_its_limits_only_when_faulty(tmp_path):
    net = Linear(np.random.default_rng(0).normal(0, 1e-3, (4, 12, 12, 3)), [0] * 4)
    job = dict.fromkeys(("inception", "resnet", "vgg"), net) | {"out": tmp_path, "size": "tiny"}
    found = pa.reproduce_pixel_forensics(*labelled(net), **job, progress=False)
    limits = [(r["eps"], r["Faulty"][:-6], r["Sound"][:-6]) for r in table(found, "Table 2")]
    assert set(limits) == {
        ("2", "2.000", "1.992"), ("4", "2.000", "1.992"),
        ("150", "150.000", "150.000"), ("160", "151.061", "160.000"),
    }  # fmt: skip
    assert len(found.sections) == 8
    assert found.page.read_text(encoding="utf-8").count("<svg") == 5

    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cases/*")}
    assert pa.reproduce_pixel_forensics(*labelled(net), **job, progress=False) == found
    assert written == {path: path.stat().st_mtime_ns for path in written}
    with pytest.raises(pa.InputError, match="other VGG19 weights"):
        pa.reproduce_pixel_forensics(*labelled(net), **job | {"vgg": small_cnn()})


def test_the_faulty_step_fades_the_image_whatever_the_gradient():
    [image], space = noise(1), SPACES["caffe"]
    backend = pa.load_model(small_cnn()).backend
    with torch.no_grad():
        [levels] = clipped_steps(backend, space, image[None], np.array([0]), False, 8, 2, 7)
    values = space.from_levels(image)
    is_far = np.abs(values) > 10
    assert np.allclose((levels - image)[is_far], -8 * np.sign(values[is_far]))


def test_estimates_have_known_intervals():
    assert estimates.share([1] * 5 + [0] * 5) == "50.0% (19 to 81; n=10)"
    assert estimates.mean([1, 2, 3], ".2f", least=-9) == "2.00 (-0.48 to 4.48; n=3)"
    assert estimates.clustered_share([1, 0] * 5, 9) == "50.0% (19 to 81; n=10)"
    assert estimates.share([]) == estimates.mean([]) == estimates.mean_share([]) == "-"


def test_the_command_runs_on_the_zoo(tmp_path, capsys):
    np.savez(tmp_path / "x.npz", images=noise(2, 32, 32), labels=[0, 1])
    command = f"reproduce one-pixel --cifar {tmp_path}/x.npz --network nin --tiny --json --out"
    assert main([*command.split(), str(tmp_path)]) == 2
    assert main([*command.split(), str(tmp_path / "out")]) == 0
    assert json.loads(capsys.readouterr().out)["tables"][0]["rows"][0][:2] == ["NiN", "87.2%"]
