"""The stored run, and the figures and page that are made from it."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest
from toys import Linear, audit, constant, flat, graded, needs_white_pixels, noise, small_cnn

import pixelaudit as pa
from pixelaudit.metrics.rates import Rate
from pixelaudit.store import mending
from pixelaudit.store.schema import FORMAT_VERSION
from pixelaudit.store.writer import RunWriter


@given(st.integers(1, 500), st.data())
def test_intervals_are_exact(total, data):
    count = data.draw(st.integers(0, total))
    assert Rate(count, total).interval == pytest.approx(
        binomtest(count, total).proportion_ci(), abs=1e-9
    )


def test_accuracy_is_the_worst_case_over_all_attacks_within_a_budget():
    attacks = ["random:queries=1", "corners", "corners:pixels=2", "random:pixels=3,queries=1"]
    summary = audit(*graded(), attacks).summary()
    assert summary.clean_accuracy == Rate(4, 5)
    assert summary.accuracy_by_pixels == {1: Rate(3, 5), 2: Rate(2, 5), 3: Rate(2, 5)}
    assert [attack.success for attack in summary.attacks[1:3]] == [Rate(1, 4), Rate(2, 4)]


def test_a_moved_run_opens_whole(tmp_path):
    attacks = ["pixel:target=all,queries=90", "de:population=9,generations=3"]
    result = audit(small_cnn(), noise(6), [0, 1, 2, 3, 0, 1], attacks, out=tmp_path / "here")
    outcomes, frame, summary = result.outcomes, result.to_frame(), result.summary()
    opened = pa.open_run(shutil.move(tmp_path / "here", tmp_path / "there #1?"))
    assert (opened.outcomes, opened.summary()) == (outcomes, summary)
    assert opened.to_frame().equals(frame)
    assert frame.status.tolist() == [outcome.status for outcome in outcomes]
    assert {path.name for path in opened.folder.glob("[!.]*")} == {
        "run.sqlite",
        "clean",
        "examples",
    }
    for outcome in opened.outcomes:
        for example in outcome.examples:
            assert np.array_equal(example.clean, noise(6)[outcome.index])


def test_a_run_without_a_folder_cleans_up_and_its_outcomes_outlive_it():
    result = audit(*graded())
    folder, outcomes = result.folder, result.outcomes
    del result
    assert not folder.exists()
    assert outcomes[0].image.shape == (6, 6, 3)


def test_nothing_is_overwritten(tmp_path):
    audit(*graded(), out=tmp_path / "run")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for out in (tmp_path / "run", tmp_path, tmp_path / "run" / "run.sqlite"):
        with pytest.raises(pa.InputError, match="choose another"):
            audit(*graded(), out=out, seed=1)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("PRAGMA user_version = 99", "newer pixelaudit"),
        ("UPDATE examples SET path = '../other.png'", "lacks its file"),
        ("DROP TABLE info", "cannot read"),
    ],
)
def test_a_store_that_is_not_ours_is_refused(damage, message, tmp_path):
    audit(*graded(), out=tmp_path / "run")
    Image.new("RGB", (6, 6)).save(tmp_path / "other.png")
    with closing(sqlite3.connect(tmp_path / "run" / "run.sqlite")) as db:
        db.executescript(damage)
    with pytest.raises(pa.InputError, match=message):
        list(pa.open_run(tmp_path / "run").outcomes)


def test_images_of_the_target_s_class_are_left_out_of_its_row():
    summary = audit(
        needs_white_pixels(3), flat(0, count=10), [0] * 9 + [1], "pixel:target=0"
    ).summary()
    assert (summary.clean_accuracy, summary.accuracy) == (Rate(9, 10), {})
    assert list(summary.targeted["0"].values()) == [Rate(0, 1)]


def test_scores_that_never_move_are_pointed_out():
    result = audit(constant, noise(2), attacks="pixel:queries=60")
    assert "inconclusive on 2 images, whose scores" in " ".join(result.summary().notes)


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_a_run_in_each_later_format_opens_whole_and_is_not_changed(tmp_path, version):
    stored = Path(__file__).parent / f"stored/format-{version}"
    result = pa.open_run(shutil.copytree(stored, tmp_path / "run"))
    then = json.loads(stored.with_suffix(".json").read_text())
    now = json.loads(json.dumps(result.summary().as_dict()))
    for old, new in zip(then.pop("attacks"), now["attacks"], strict=True):
        assert old.items() <= new.items()
    for old, new in zip(then.pop("notes"), now["notes"], strict=True):
        assert old.startswith(new)  # earlier versions went on to give advice
    assert then.items() <= now.items()
    examples = [example for outcome in result.outcomes for example in outcome.examples]
    assert len(examples) == len(list(stored.glob("examples/*/*.png"))) > 0
    assert all(example.size.pixels == len(example.changes) for example in examples)
    assert "Download PNG" in result.report().read_text(encoding="utf-8")
    assert (result.folder / "run.sqlite").read_bytes() == (stored / "run.sqlite").read_bytes()


def test_a_run_in_format_1_opens_whole_and_is_not_changed(tmp_path):
    stored = Path(__file__).parent / "stored"
    folder = shutil.copytree(stored / "format-1", tmp_path / "run")
    result = pa.open_run(folder)
    then, now = json.loads((stored / "format-1.json").read_text()), result.summary().as_dict()
    for old, new in zip(then.pop("attacks"), now["attacks"], strict=True):
        assert old.items() <= new.items()
    assert then.items() <= now.items()
    fooled = [outcome for outcome in result.outcomes if outcome.status == "fooled"]
    assert [len(outcome.changes) for outcome in fooled] == [1, 1, 2, 3]
    assert fooled[-1].size == (3, 1, pytest.approx(np.linalg.norm(fooled[-1].image / 255)))
    assert result.to_frame().l2.count() == 4
    assert "3 pixels" in result.report().read_text(encoding="utf-8")
    assert (folder / "run.sqlite").read_bytes() == (stored / "format-1/run.sqlite").read_bytes()


def resume_format_3(folder, **options):
    return audit(*graded(), ["pixel", "fgsm:eps=32/255", "corners"], out=folder, **options)


def test_a_run_in_format_3_is_migrated_only_by_a_resume_that_succeeds(tmp_path, monkeypatch):
    stored = Path(__file__).parent / "stored/format-3"
    folder = shutil.copytree(stored, tmp_path / "run")
    before = pa.open_run(folder).outcomes

    def version():
        with closing(sqlite3.connect(folder / "run.sqlite")) as db:
            return db.execute("PRAGMA user_version").fetchone()[0]

    with pytest.raises(pa.InputError, match="seed"):
        resume_format_3(folder, seed=1)
    assert (folder / "run.sqlite").read_bytes() == (stored / "run.sqlite").read_bytes()

    with monkeypatch.context() as patch:
        patch.setattr(mending, "renumber", lambda db, _: db.execute("not SQL"))
        with pytest.raises(pa.InputError, match="cannot write"):
            resume_format_3(folder)
    assert (version(), pa.open_run(folder).outcomes) == (3, before)

    outcomes = resume_format_3(folder).outcomes
    assert (version(), outcomes[:10], len(outcomes)) == (FORMAT_VERSION, before, 15)


def test_details_are_stored(tmp_path):
    fooled = audit(*graded(), out=tmp_path).outcomes[0]
    detailed = replace(
        fooled,
        sample=replace(fooled.sample, index=9, details={"labels": [0, 1]}),
        examples=(replace(fooled.examples[0], details={"file": "jpeg"}),),
        details={"masks": 13},
    )
    with closing(RunWriter(tmp_path)) as writer:
        writer.begin([], {})
        writer.add([detailed], {})
    found = pa.open_run(tmp_path).outcomes[-1]
    assert (found, found.examples[0].details["file"]) == (detailed, "jpeg")


def test_a_status_from_a_later_version_is_not_taken_for_robust(tmp_path):
    audit(*graded(), out=tmp_path)
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as db, db:
        db.execute("UPDATE outcomes SET status = 'unheard of' WHERE status = 'not_found'")
    assert pa.open_run(tmp_path).summary().accuracy_by_pixels[1].count == 0


def test_a_search_for_the_smallest_change_gives_a_curve():
    weights = np.zeros((2, 1, 1, 3))
    weights[1, ..., 0] = 1
    images = np.concatenate([flat(level, 1, 1) for level in (99, 97, 97, 90, 120)])
    result = audit(Linear(weights, [100.5, 0]), images, [0] * 5, ["cw-linf:steps=9", "min-l2"])
    summary = result.summary()
    assert summary.curve("linf") == {
        levels / 255: Rate(right, 5) for levels, right in {1: 4, 2: 3, 4: 1, 11: 0}.items()
    }
    assert {eps: rate.count for eps, rate in summary.curve("l2").items()} == {
        0.01: 3, 0.015: 3, 0.02: 1, 0.03: 1, 0.05: 0,
    }  # fmt: skip
    assert "L-inf 4/255" in result.report().read_text(encoding="utf-8")
