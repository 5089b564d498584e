"""Thresholds, comparisons and exports."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from toys import Linear, audit, constant, flat, noise, sturdy

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.core.errors import UnreadableError
from pixelaudit.data.dataset import Dataset
from pixelaudit.studies.compare.measure import Difference

LEVELS = (99, 98, 97, 96, 95, 90, 80, 70, 60, 120)


def run_with_boundary(boundary, levels=LEVELS, attack="pgd:eps=2/255,4/255", size=1, **options):
    """An image is of class 0 while its first value is below the boundary."""
    weights = np.zeros((2, size, size, 3))
    weights[1, 0, 0, 0] = 1
    images = np.concatenate([flat(level, size, size) for level in levels])
    return audit(Linear(weights, [boundary, 0]), images, [0] * len(levels), attack, **options)


@pytest.fixture(scope="module")
def weak(tmp_path_factory):
    """90% right when clean, 80% within 2/255 and 60% within 4/255."""
    return run_with_boundary(100.5, out=tmp_path_factory.mktemp("weak"))


@pytest.mark.parametrize("threshold", [0.6, "60%", "60", " 60 % ", "linf=2/255:80%", 0])
def test_a_threshold_that_is_met_exactly_passes(weak, threshold):
    assert weak.shortfalls(threshold) == []


def test_a_missed_threshold_is_named_and_gives_status_1(weak, capsys):
    assert weak.shortfalls("linf=0.008:0.81", "61%") == [
        "accuracy within L-inf 2/255 is 8/10 = 80.0% (44.4% to 97.5%), below 81%",
        "accuracy within L-inf 4/255 is 6/10 = 60.0% (26.2% to 87.8%), below 61%",
    ]
    assert main(["report", str(weak.folder), "--fail-under", "0.6"]) == 0
    capsys.readouterr()
    assert main(["report", str(weak.folder), "--fail-under", "0.7", "--json"]) == 1
    assert len(json.loads(capsys.readouterr().out)["shortfalls"]) == 1


@pytest.mark.parametrize(
    "threshold",
    [
        "",
        "x",
        "-1",
        "101",
        "nan",
        "0,5",
        "linf=8:50%",
        "linf=8/255:5%",
        "linf=3/255:5%",
        "pixels=1:5%",
    ],
)
def test_a_threshold_that_cannot_be_judged_is_refused(weak, threshold):
    with pytest.raises(pa.InputError):
        weak.shortfalls(threshold)


def test_runs_are_compared_image_by_image_in_any_order(weak, tmp_path):
    strong = run_with_boundary(102.5, LEVELS[::-1], out=tmp_path)
    found = pa.compare(weak, strong)
    assert found.rows == [
        Difference("none", 10, 9, 0, 0),
        Difference("L-inf 2/255", 10, 8, 0, 1),
        Difference("L-inf 4/255", 10, 6, 0, 2),
    ]
    assert found.notes == []
    assert "+20.0 (-14.6 to +47.9)" in str(found)
    assert "+20.0 (-14.6 to +47.9)" in strong.report().read_text(encoding="utf-8")


def test_a_comparison_says_what_the_runs_do_not_share(weak):
    found = pa.compare(weak, run_with_boundary(100.5, LEVELS[:4], "fgsm:eps=2/255"))
    assert [(row.change, row.images) for row in found.rows] == [("none", 4), ("L-inf 2/255", 4)]
    assert "the 4 with a result in both" in found.notes[0]
    assert "Only B ran fgsm:eps=2/255" in found.notes[2]
    with pytest.raises(pa.InputError, match="no image in common"):
        pa.compare(weak, run_with_boundary(100.5, (1, 2, 3)))


def test_models_that_resize_differently_are_paired_by_name_in_the_same_file(tmp_path):
    np.save(tmp_path / "x.npy", noise(3))

    def at(size, data):
        return audit(pa.load_model(constant, size=size), data, attacks="random:queries=1")

    found = pa.compare(at(6, tmp_path / "x.npy"), at(8, tmp_path / "x.npy"))
    assert (found.rows[0].images, "by name" in found.notes[0]) == (3, True)
    with pytest.raises(pa.InputError, match="no image in common"):
        pa.compare(at(6, noise(3)), at(8, noise(3, seed=1)))


def test_the_gate_counts_an_image_with_an_error_as_wrong():
    def read(index):
        if index:
            raise UnreadableError("broken")
        return noise(1)[0]

    result = audit(sturdy, Dataset("some", list("abcd"), read, 3), attacks="random:queries=1")
    assert result.shortfalls("25%") == []
    assert "counting 3 with errors as wrong" in result.shortfalls("26%")[0]


def test_a_budget_that_will_not_be_searched_is_refused_before_the_model_is_loaded(capsys):
    assert main(["run", "m.py:f", "x", "-a", "pgd", "--fail-under", "linf=4/255:1%"]) == 2
    assert "no attack searches L-inf 4/255, only L-inf 8/255" in capsys.readouterr().err


@given(st.integers(0, 60), st.integers(0, 60), st.integers(1, 60))
def test_the_paired_figures_agree_with_scipy_and_mirror(only_a, only_b, rest):
    row = Difference("", only_a + only_b + rest, 0, only_a, only_b)
    mirror = Difference("", row.images, 0, only_b, only_a)
    expected = binomtest(only_a, only_a + only_b).pvalue if only_a + only_b else 1
    assert row.p_value == pytest.approx(expected)
    assert row.interval[0] <= row.value <= row.interval[1]
    assert row.interval == pytest.approx([-end for end in mirror.interval[::-1]])


def test_the_paired_interval_covers_the_truth():
    draws = np.random.default_rng(0).multinomial(100, [0.03, 0.1, 0.87], 4000)
    ends = np.array([Difference("", 100, 0, a, b).interval for a, b, _ in draws])
    assert 0.94 < ((ends[:, 0] <= 0.07) & (ends[:, 1] >= 0.07)).mean() < 0.98


@pytest.mark.parametrize(
    ("suffix", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet), ("json", pd.read_json)]
)
def test_an_export_reads_back_and_never_overwrites(weak, tmp_path, suffix, read):
    command = ["export", str(weak.folder), str(path := tmp_path / f"rows.{suffix}")]
    assert main(command) == 0
    frame, expected = read(path), weak.to_frame()
    assert list(frame.columns) == list(expected.columns)
    assert list(frame.status) == list(expected.status)
    assert np.allclose(frame.linf, expected.linf, equal_nan=True)
    assert (main(command), main([*command, "--force"])) == (2, 0)


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "a\r=b", 'a,"b"']
    data = Dataset("some", names, noise(len(names)).__getitem__, 3)
    result = audit(constant, data, attacks="random:queries=1")
    with result.export(tmp_path / "x.csv").open(newline="", encoding="utf-8") as file:
        found = [row["name"] for row in csv.DictReader(file)]
    assert found == [f"'{name}" for name in names[:6]] + names[6:]
    assert [
        row["name"] for row in json.loads(result.export(tmp_path / "x.json").read_text())
    ] == names
