import json
from itertools import product
from math import comb
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from toys import Counting, audit, flat, needs_white_pixels, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.oracle.scorers import ConeScorer
from pixelaudit.studies.faults.kinds import parse_faults
from pixelaudit.studies.faults.rates import mean_interval

HOT = "hot:pixels=1"
PALETTES = {"hot": [255], "dead": [0], "stuck": [0, 255]}


def faults(*args, **options):
    return pa.faults(*args, **{"progress": False, "allow_chance": True, **options})


def overall(found, fault=HOT):
    return found.to_frame().set_index(["fault", "class"]).loc[fault, "all"]


def scores_of(net):
    def scores(images):
        with torch.no_grad():
            return net(torch.tensor(images.copy()).permute(0, 3, 1, 2) / 255).numpy()

    return scores


def plain_loop(scores, image, fault):
    """Whether each placement changes the answer, as (rows, columns, colours)."""
    name, unit = fault.split("=")[0].split(":")
    height, width, channels = image.shape
    rows = [slice(None)] if unit == "columns" else range(height)
    columns = [slice(None)] if unit == "rows" else range(width)
    faulty = []
    for row, column, colour in product(rows, columns, product(PALETTES[name], repeat=channels)):
        faulty.append(image.copy())
        faulty[-1][row, column] = colour
    changed = scores(np.stack(faulty)).argmax(1) != scores(image[None]).argmax()
    return changed.reshape(len(rows), len(columns), -1)


def assert_as_plain_loop(found, scores, images):
    by_image = found.by_image()
    for fault in found.faults:
        expected = np.stack([plain_loop(scores, image, fault) for image in images])
        own = by_image[by_image.fault == fault]
        assert own.changed.tolist() == expected.sum((1, 2, 3)).tolist()
        assert own.exact.all()
        assert overall(found, fault).rate == pytest.approx(expected.mean())
        np.testing.assert_allclose(found.map(fault), expected.mean((0, 3)))
    assert by_image.changed.sum() > 0


def corner_model(images):
    """Class 1 if the last row's last pixel is bright."""
    return np.column_stack([np.full(len(images), 200.5), images[:, -1, -1, 0]]) / 10


@pytest.mark.parametrize(("channels", "evaluator"), [(3, "cone"), (1, "cone"), (3, "dense")])
def test_the_counts_are_those_of_a_plain_loop(channels, evaluator):
    net, images = small_cnn(channels), noise(3, 12, 10, channels)[..., ::-1]
    found = faults(net, images, evaluator=evaluator)
    assert (len(found.faults), found.as_dict()["evaluator"]) == (5, evaluator)
    assert_as_plain_loop(found, scores_of(net), images)


class Ending(torch.nn.Module):
    def __init__(self, net, last):
        super().__init__()
        self.net, self.last = net, last

    def forward(self, x):
        return self.last(self.net(x))


@pytest.mark.parametrize(
    "last",
    [
        lambda z: z.softmax(1),
        lambda z: z.argmax(1),
        lambda z: (2 * z).round(),  # ties
        lambda z: (z + 16).sigmoid(),  # ties that the logits do not have
    ],
    ids=["softmax", "labels", "rounded", "saturated"],
)
@pytest.mark.parametrize("is_callable", [False, True])
def test_the_models_own_answer_decides(last, is_callable):
    net, images = Ending(small_cnn(), last), noise(6)
    raw = scores_of(net)
    is_labels = raw(images).ndim == 1
    output = "sigmoids" if not is_labels and raw(images).min() > 0.99 else None
    model = pa.load_model(raw if is_callable else net, classes=4, output=output)
    scores = (lambda x: np.eye(4)[raw(x)]) if is_labels else raw
    assert_as_plain_loop(faults(model, images, faults=[HOT, "dead:rows=1"]), scores, images)


@pytest.mark.filterwarnings("ignore")
def test_onnx_goes_through_the_cone(tmp_path):
    net, images, path = small_cnn(), noise(4), tmp_path / "net.onnx"
    torch.onnx.export(net, torch.zeros(1, 3, 12, 12), path, dynamo=False)
    found = faults(pa.load_model(path), images, faults=HOT, evaluator="cone")
    assert_as_plain_loop(found, scores_of(net), images)


def test_a_defence_is_in_front_of_the_model():
    model, images = pa.defended(small_cnn(), "median"), noise(6)
    found = faults(model, images, faults=[HOT, "dead:rows=1"])
    assert_as_plain_loop(found, model.calibrated(images[0]).logits, images)


def test_fast_scores_that_go_wrong_are_not_believed(monkeypatch):
    honest = ConeScorer.score

    def biased(self, edits, criterion):
        return honest(self, edits, criterion) + (len(edits.slots) > 9) * torch.tensor([9, 0, 0, 0])

    monkeypatch.setattr(ConeScorer, "score", biased)
    net, images = small_cnn(), noise(5)
    assert_as_plain_loop(faults(net, images, faults=HOT, evaluator="cone"), scores_of(net), images)


def test_a_model_whose_scores_depend_on_the_batch_is_asked_alone():
    def scores(images):
        return corner_model(2.0 * images - images.mean(0))

    images = flat(150, count=2)
    assert_as_plain_loop(faults(scores, images, faults=HOT), corner_model, images)


def test_rates_are_by_class_and_leave_out_what_was_wrong():
    images = flat(100, 5, 9, count=5)
    images[3:, -1, -1] = 250
    model = pa.load_model(corner_model, classes=["ok", "all"])
    found = faults(model, images, [0, 0, 1, 1, 1], [HOT, "dead:columns=1"])
    table = found.to_frame()
    assert table["class"].tolist() == ["all", "ok", "all (class 1)"] * 2
    assert table.rate.tolist() == pytest.approx([1 / 90, 1 / 45, 0, 1 / 18, 0, 1 / 9])
    assert (table.images.tolist(), table.already_wrong.tolist()) == ([4, 2, 2] * 2, [1, 0, 1] * 2)
    assert np.argwhere(found.map("hot")).tolist() == [[4, 8]]


def test_several_pixels_are_distinct_and_uniform():
    """On a half white image, three more white pixels are needed: a hypergeometric chance."""
    images = flat(0, count=1)
    images[0, :3] = 255
    found = faults(needs_white_pixels(21), images, faults="hot:pixels=2,4,36", trials=3000)
    chance = sum(comb(18, new) * comb(18, 4 - new) for new in (3, 4)) / comb(36, 4)
    rates = found.by_image()
    assert rates.rate.tolist() == [0, pytest.approx(chance, abs=0.025), 1]
    assert not rates.exact.any()


def test_each_image_has_its_own_stream():
    net, images = small_cnn(), noise(6)

    def changed(images, given="stuck:pixels=4", **options):
        table = faults(net, images, faults=given, trials=100, **options).by_image()
        return table.changed.tolist()[-len(images) :]

    together = changed(images)
    assert changed(images[::-1], batch_size=7)[::-1] == together
    assert changed(images[4:], [HOT, "stuck:pixels=4"]) == together[4:]
    assert changed(images, seed=1) != together


def test_a_large_image_is_sampled_unless_all_are_asked_for():
    image = flat(100, 40, 30, 1)
    sampled, whole = (faults(corner_model, image, faults=HOT, trials=t) for t in (None, "all"))
    assert overall(sampled)[["trials", "exact"]].tolist() == [256, False]
    assert overall(whole)[["changed", "trials", "exact"]].tolist() == [1, 1200, True]
    assert sampled.map(HOT).size <= 16


def test_a_fault_may_lie_before_the_resize():
    originals = [flat(180, 8, 8)[0], flat(180, 12, 16)[0], flat(180, 4, 4)[0]]
    model = pa.load_model(corner_model, size=4)

    def scores(images):
        resized = (Image.fromarray(i).resize((4, 4), Image.Resampling.BILINEAR) for i in images)
        return corner_model(np.stack(list(map(np.array, resized))))

    pictures = list(map(Image.fromarray, originals))
    found = faults(model, pictures, faults=["hot:rows=1", "hot:rows=1,on=original"])
    expected = [plain_loop(scores, image, "hot:rows=1").mean() for image in originals]
    assert found.by_image().rate.tolist() == [1 / 4] * 3 + expected
    assert len(set(expected)) > 1
    assert "4x4 input, after resizing from 8x8" in str(faults(model, pictures, faults=HOT))


def test_a_random_model_has_a_control():
    rng = np.random.default_rng(0)

    def scores(images):
        flips = rng.random(len(images)) < 0.1
        return np.column_stack([np.ones(len(images)), 2 * flips + rng.random(len(images)) / 9])

    found = faults(scores, flat(0, count=8), faults="dead:pixels=1")
    assert found.to_frame().rate.tolist() == pytest.approx([0.1] * 4, abs=0.05)
    assert found.faults == ["none", "dead:pixels=1"]
    assert not found.to_frame().exact.any()


def test_nan_is_a_change_and_an_error_fails_a_gate():
    def scores(images):
        if ((images[:, 0, 0, 0] == 255) & (images[:, 1, 1, 0] == 7)).any():
            raise RuntimeError("no")
        return np.where(images[:, 2, 2, :1] == 255, np.nan, corner_model(images))

    images = np.concatenate([flat(100, count=3), flat(7)])
    found = faults(scores, images, faults=HOT)
    assert overall(found)[["changed", "nan", "images", "errors"]].tolist() == [6, 3, 3, 1]
    assert [name for name, _ in found.errors()] == ["3"]
    assert "1 image with errors" in found.shortfalls("29%")[0]
    assert not found.shortfalls("30%")  # (3 * 2 / 36 + 1) / 4


def test_gates():
    model = pa.load_model(corner_model, classes=["ok", "a:b, c"])
    found = faults(model, flat(100, 5, 5, count=2), faults=[HOT, "dead:rows=1"])
    assert not found.shortfalls("4%", 0.04, "dead:rows=1:0", "hot,class=ok:4%", "class=0:4%")
    assert found.shortfalls("3.9%") == [f"{HOT} changes 4% of the answers, above 3.9%"]
    assert "no image of class a:b, c" in found.shortfalls("class=a:b, c:50%")[0]
    for text in ("x", "1", "100%", "-1%", "stuck:1%", "class=cat:1%", "pixels=1:40%"):
        with pytest.raises(pa.InputError):
            found.shortfalls(text)


def test_a_sample_without_a_change_does_not_show_a_lower_rate_than_it_can():
    found = faults(corner_model, flat(100), faults="dead:pixels=2", trials=100)
    assert overall(found, "dead:pixels=2").rate == 0
    assert "up to 3.6%" in found.shortfalls("3%")[0]
    assert not found.shortfalls("4%")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"faults": "warm"}, "unknown fault"),
        ({"faults": []}, "no fault"),
        ({"faults": "hot:pixels=0"}, "pixels=0"),
        ({"faults": "hot:pixels=37"}, "more pixels than a 6x6"),
        ({"faults": "dead:rows=7,on=original"}, "more rows"),
        ({"faults": "dead:rows=1,columns=1"}, "only one"),
        ({"trials": 10**7}, "1,000,000"),
        ({"trials": "many"}, "whole number"),
        ({"thresholds": ["class=9:1%"]}, "no class 9"),
        ({"allow_chance": False, "labels": [1] * 30}, "allow_chance=True"),
    ],
)
def test_bad_input_is_refused_before_the_work(options, message, tmp_path):
    model = Counting(corner_model)
    with pytest.raises(pa.InputError, match=message):
        faults(model, flat(100, count=30), out=tmp_path / "out", **options)
    assert model.seen < 100
    assert not (tmp_path / "out").exists()


@given(st.sampled_from(["pixels", "rows", "columns"]), *[st.integers(1, 5)] * 3)
@settings(max_examples=20)
def test_a_placement_covers_just_its_sites(unit, amount, height, width):
    shape = height + amount, width + amount, 3
    [fault] = parse_faults(f"stuck:{unit}={amount}")
    [placements] = fault.placements(shape, 5, 5, np.random.default_rng(0))
    for positions in fault.pixels_of(placements, shape)[0]:
        covered = np.isin(np.arange(shape[0] * shape[1]), positions).reshape(shape[:2])
        whole = {"pixels": covered, "rows": covered.all(1), "columns": covered.all(0)}[unit]
        assert (whole.sum(), covered.sum()) == (amount, len(positions))


@given(st.lists(st.sampled_from([0, 0.001, 0.3, 1]), min_size=1, max_size=40))
@settings(max_examples=20)
def test_the_interval_holds_the_mean(shares):
    low, high = mean_interval(shares)
    assert 0 <= low <= np.mean(shares) <= high <= 1 + 1e-12


def test_the_interval_counts_images_and_not_trials():
    assert mean_interval([0] * 100) == (0, pytest.approx(1 - 0.025**0.01))
    assert mean_interval([1e-9, *[0] * 89, *[1] * 10]) == pytest.approx((0.049, 0.176), abs=0.003)


@pytest.mark.parametrize(("fragile", "share"), [(0.02, 0.9), (0.1, 0.05), (0.5, 0.5)])
@pytest.mark.parametrize("others", [0, 0.002])
def test_the_interval_covers_when_a_few_images_make_the_rate(fragile, share, others):
    rng, truth = np.random.default_rng(0), fragile * share + (1 - fragile) * others
    samples = rng.binomial(16, np.where(rng.random((60, 30)) < fragile, share, others)) / 16
    assert sum(low <= truth <= high for low, high in map(mean_interval, samples)) >= 57


def test_a_stopped_measurement_fails_gates_and_goes_on(tmp_path):
    images, stop_at = noise(6, 4, 4) // 2, [100]

    def scores(batch):
        if model.seen > stop_at[0] and len(batch) > 9:
            raise KeyboardInterrupt
        return corner_model(batch)

    model = Counting(scores)
    with pytest.raises(KeyboardInterrupt):
        faults(model, images, faults=HOT, out=tmp_path)
    partial = pa.open_faults(tmp_path)
    assert 0 < overall(partial).images < 6
    assert "partial" in partial.shortfalls("99%")[0]
    stop_at[0], model.batches = np.inf, []
    found, whole = (
        faults(model, images, faults=HOT, out=tmp_path),
        faults(corner_model, images, faults=HOT),
    )
    assert sum(len(batch) == 16 for batch in model.batches) == 6 - overall(partial).images
    assert found.to_frame().equals(whole.to_frame())
    assert np.array_equal(pa.open_faults(tmp_path).map(HOT), whole.map(HOT))
    assert len(json.loads((tmp_path / "faults.json").read_text())) == 1


def test_faults_and_attacks_share_a_run_of_one_model(tmp_path):
    model, images = pa.load_model(small_cnn(), classes=["<script>x</script>", *"bcd"]), noise(8)
    first = faults(model, images, faults="dead:rows=1", out=tmp_path)
    result = pa.audit(model, images, attacks="random:queries=1", out=tmp_path, progress=False)
    assert pa.open_faults(result).to_frame().equals(first.to_frame())
    faults(model, noise(8, seed=1), faults="dead:rows=1", out=tmp_path)
    faults(model, images, faults=[HOT, "dead:rows=1"], out=tmp_path)
    page = result.report().read_text(encoding="utf-8")
    assert (page.count("<h3>Faults on 8"), page.count('href="#faults"')) == (2, 1)
    assert "<script>x" not in page
    with pytest.raises(pa.InputError, match="weights"):
        faults(small_cnn(seed=1), images, out=tmp_path)
    with pytest.raises(pa.InputError, match="no faults"):
        pa.open_faults(audit(model, images[:2], attacks="random:queries=1", allow_chance=True))


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("from toys import small_cnn")
    np.save("x.npy", noise(6))
    command = ["faults", "net.py:small_cnn", str(tmp_path / "x.npy"), "-f", "dead:rows=1"]
    command += ["--out", "run", "--json", "--fail-over"]
    assert main([*command, "0.1%"]) == 1
    facts = json.loads(capsys.readouterr().out)
    assert facts["rates"][0]["rate"] == overall(pa.open_faults("run"), "dead:rows=1").rate > 0
    assert len(facts["shortfalls"]) == 1
    assert (main([*command, "99%"]), main([*command, "hot:1%"])) == (0, 2)
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "<svg" in page
    assert str(tmp_path) not in page
