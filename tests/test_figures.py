"""Figures that mean what their row says: targets, full-strength examples and robust accuracy."""

from pathlib import Path

import numpy as np
import pytest
from toys import Linear, audit, flat, needs_white_pixels, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.core.threat import threat_model
from pixelaudit.metrics.rates import Rate

EIGHT = threat_model("linf", 8 / 255)


def brighter_than(level):
    weights = np.zeros((2, 4, 4, 3))
    weights[1] = 1 / 48
    return Linear(weights, [level, 0])


def inspection_line(attacks, **options):
    """Of 36 defects, one is missed anyway and 30 more within 8 levels. No good part is close."""
    levels = [50] * 264 + [99] + [104] * 30 + [150] * 5
    images = np.concatenate([flat(level, 4, 4) for level in levels])
    model = pa.load_model(brighter_than(100), classes=["ok", "defect"])
    return audit(model, images, [0] * 264 + [1] * 36, attacks, **options)


def test_a_targeted_attack_has_its_own_rows_and_gates(tmp_path):
    result = inspection_line("apgd:target=ok", out=tmp_path)
    summary = result.summary()
    assert (summary.accuracy, summary.targeted) == ({}, {"ok": {EIGHT: Rate(5, 36)}})
    assert "L-inf 8/255, targeted at ok 5/36" in " ".join(str(result).split())
    assert "targeted at ok" in result.report().read_text(encoding="utf-8")
    assert summary.as_dict()["accuracy_by_target"][0]["total"] == 36
    assert len(result.shortfalls("85%", "linf=8/255:1%", "target=ok:14%")) == 3
    assert result.shortfalls("target=ok:13%", "linf=8/255,target=0:13%") == []
    assert main(["report", str(tmp_path), "--fail-under", "85%"]) == 1
    with pytest.raises(pa.InputError, match="no attack aims at defect"):
        result.shortfalls("target=defect:1%")


def test_untargeted_rows_are_for_the_budgets_that_an_untargeted_attack_searched():
    result = inspection_line(["apgd:target=ok", "fgsm:eps=2/255"])
    assert result.summary().accuracy == {threat_model("linf", 2 / 255): Rate(299, 300)}
    assert result.shortfalls("linf=8/255:1%")
    assert [row.change for row in pa.compare(result, result).rows] == [
        "none", "L-inf 2/255", "L-inf 8/255, targeted at ok",
    ]  # fmt: skip


def test_an_untargeted_gate_on_targeted_attacks_is_refused_before_the_run(capsys):
    assert main(["run", "m.py:f", "x", "-a", "apgd:target=ok", "--fail-under", "85%"]) == 2
    assert "target=CLASS" in capsys.readouterr().err


def greys():
    return np.concatenate([flat(level, 4, 4) for level in (99, 99, 98, 60)])


def test_transfer_uses_examples_of_the_whole_budget(tmp_path):
    """One or two levels fool the source. The other model takes seven."""
    run = audit(brighter_than(99.5), greys(), attacks="apgd:eps=2/255,8/255", out=tmp_path)
    before = run.summary().as_dict()
    small, large = pa.transfer(run, brighter_than(105.5), progress=False).pairs
    assert (large.attack, large.mean_linf) == ("apgd:eps=8/255", pytest.approx(8 / 255))
    assert (small.transfer, large.transfer) == (Rate(0, 3), Rate(3, 3))
    assert run.summary().as_dict() == before


def test_without_the_source_model_rows_are_named_by_their_true_size(tmp_path):
    audit(brighter_than(99.5), greys(), attacks="apgd:eps=2/255,8/255", out=tmp_path)
    found = pa.transfer(tmp_path, brighter_than(105.5), progress=False)
    assert found.pairs[0].attack == "apgd at its first success, mean L-inf 2.0/255"
    assert found.matrix().shape == (2, 1)
    assert "8/255" not in str(found)


def test_a_few_pixels_are_all_spent_too():
    run = audit(needs_white_pixels(1), flat(0), attacks="pixel:pixels=5")
    [pair] = pa.transfer(run, needs_white_pixels(5), progress=False).pairs
    assert (run.outcomes[0].size.pixels, pair.mean_pixels, pair.transfer) == (1, 5, Rate(1, 1))


def test_defend_is_tried_on_examples_of_the_whole_budget():
    """Five bits undo a change of one level here, and not one of eight."""
    run = audit(brighter_than(99.5), flat(99, 4, 4), attacks="apgd:eps=1/255,8/255")
    _, bits = pa.defend(run, defences="bit-depth", detectors=[], progress=False).rows
    assert (bits.attack, bits.undone) == ("apgd:eps=8/255", Rate(0, 1))


def test_defences_are_judged_by_robust_accuracy_on_the_same_images():
    """The defence loses the three close calls when clean, and the attack takes them without it."""
    images = np.concatenate([flat(level, 4, 4) for level in [40] * 6 + [140] * 4 + [97] * 3])
    run = audit(brighter_than(98), images, [0] * 6 + [1] * 4 + [0] * 3, "fgsm:eps=2/255")
    found = pa.defend(run, defences="bit-depth", detectors=[], progress=False)
    none, bits = found.rows
    assert (none.fresh_success, bits.fresh_success) == (Rate(3, 13), Rate(0, 10))
    assert none.fresh_accuracy == bits.fresh_accuracy == Rate(10, 13)
    assert "<td>bit-depth:bits=5</td><td>76.9%" in run.report().read_text(encoding="utf-8")


def test_hardening_that_starts_again_with_another_attack_gives_that_one_s_figure(
    tmp_path, monkeypatch
):
    from pixelaudit.training.checkpoint import Checkpoint

    net, images = small_cnn(), noise(120)
    labels = pa.load_model(net).logits(images).argmax(1)
    job = {"out": tmp_path / "new.safetensors", "epochs": 1, "progress": False}

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Checkpoint, "take_steps", stop)
        pa.harden(net, images, labels, "pgd:eps=32/255", **job)
    again = pa.harden(net, images, labels, "fgsm:eps=1/255", **job)
    fresh = pa.harden(
        net, images, labels, "fgsm:eps=1/255", **job | {"out": tmp_path / "b.safetensors"}
    )
    assert again.success[0] == fresh.success[0] != Rate(12, 12)
    assert again.comparison.rows == fresh.comparison.rows
    assert Path(tmp_path / "new-audits/before/run.sqlite").exists()


@pytest.mark.parametrize("count", [1, 30])
def test_a_swap_of_red_and_blue_alone_is_named(count):
    found = pa.inspect(noise(count), noise(count)[..., ::-1], eps="8/255")
    assert [finding.code for finding in found.findings] == ["channel-order"]
