"""Attacks on the uploaded file, checked by serving code that shares nothing with pixelaudit."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms
from toys import Linear, audit, everything, flat, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.core.threat import Linf
from pixelaudit.core.upload import Upload
from pixelaudit.engine import work_queue
from pixelaudit.report import gallery

NET = small_cnn()
STEPS = transforms.Compose(
    [transforms.Resize(14), transforms.CenterCrop(12), transforms.ToTensor()]
)
SIZES = [(20, 31), (33, 22), (12, 12), (25, 25), (18, 40), (9, 11)]


def serve(file):
    with torch.no_grad():
        return int(NET(STEPS(Image.open(io.BytesIO(file)).convert("RGB"))[None]).argmax())


def model(net=NET):
    return pa.load_model(net, size=12, resize=14)


def by_scores(images):
    with torch.no_grad():
        return NET(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).numpy()


def photos():
    """Coarse noise, which resizing leaves about as varied as the network's usual images."""
    return [
        Image.fromarray(grains).resize((width, height), Image.NEAREST)
        for grains, (height, width) in zip(noise(len(SIZES), 9, 9), SIZES, strict=True)
    ]


def files_of(result, attack=None):
    rows = result.to_frame().dropna(subset=["path", "file"])
    rows = rows if attack is None else rows[rows.attack == attack]
    return [(row, result.folder / row.path) for _, row in rows.iterrows()]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    attacks = ["pgd:eps=16/255,file=jpeg", "pgd:eps=16/255,file=png", "pgd:eps=16/255"]
    return audit(model(), photos(), attacks=attacks, out=tmp_path_factory.mktemp("mixed"))


@pytest.mark.parametrize(
    ("net", "attack"),
    [
        (NET, "pgd:eps=16/255,file=png"),
        (NET, "apgd:eps=16/255,file=jpeg,quality=90,steps=5"),
        (NET, "pgd:norm=l2,eps=2,file=png"),
        (NET, "pgd:norm=l2,eps=2,file=jpeg"),
        (NET, "pgd:eps=24/255,file=png,target=all,steps=5"),
        (NET, "min-l2:file=png,steps=10"),
        (NET, "pixel-grad:pixels=8,file=png,queries=100"),
        (NET, "pixel:pixels=8,file=jpeg,queries=100"),
        (by_scores, "square:eps=24/255,file=jpeg,queries=40"),
        (by_scores, "square:norm=l2,eps=4,file=png,queries=40"),
        (lambda images: by_scores(images).argmax(1), "rays:eps=40/255,file=png,queries=40"),
    ],
)
def test_every_file_fools_independent_serving_code(net, attack):
    loaded = pa.load_model(net, size=12, resize=14, classes=4)
    result, threat = audit(loaded, photos(), attacks=attack), pa.attacks.parse(attack).threat_model
    assert files_of(result)
    assert not result.errors()
    for row, path in files_of(result):
        photo, image = photos()[row["index"]], Image.open(path)
        assert (image.size, image.format) == (photo.size, row.file.upper())
        assert row.label != serve(path.read_bytes()) == row.prediction
        assert threat.limit is None or row[threat.norm] <= threat.limit
        if row.file == "png":
            change = (np.array(image, float) - np.array(photo)) / 255
            assert np.abs(change).max() == pytest.approx(row.linf)
            assert np.linalg.norm(change) == pytest.approx(row.l2)
            assert change.any(2).sum() == row.pixels


def test_a_jpeg_is_the_listed_pixels_compressed():
    result = audit(model(), photos(), attacks="pixel:pixels=8,file=jpeg,quality=95,queries=100")
    examples = [example for outcome in result.outcomes for example in outcome.examples]
    assert examples
    for example in examples:
        changed, file = example.clean.copy(), io.BytesIO()
        for row, column, _, colour in example.changes:
            changed[row, column] = colour
        Image.fromarray(changed).save(file, "JPEG", quality=95)
        assert len(example.changes) <= 8
        assert file.getvalue() == example.file == (result.folder / example.path).read_bytes()


def mean_above(level, side=4):
    """Class 1 wins once the mean of its input is past this level."""
    weights = np.zeros((2, side, side, 3))
    weights[1] = 1 / weights[1].size
    return Linear(weights, [level, 0])


@settings(max_examples=5)
@given(st.integers(5, 400), st.integers(5, 400), st.sampled_from(["png", "jpeg"]))
def test_linf_reaches_the_optimum_on_a_photo_of_any_size(height, width, file):
    loaded = pa.load_model(mean_above(103.5), size=4, resize=5)
    attack = f"pgd:eps=3/255,4/255,random_start=false,steps=3,file={file}"
    result = audit(loaded, flat(100, height, width), [0], attack)
    assert [outcome.status for outcome in result.outcomes] == ["not_found", "fooled"]


@pytest.mark.parametrize("side", [64, 384])
def test_l2_is_measured_on_the_photo_also_where_its_pixels_share_cells(side):
    """Each value must move by 3 levels on average, or 2.5 where the resizing rounds up."""
    loaded = pa.load_model(mean_above(102.9), size=4, interpolation="box")
    budgets = [levels * np.sqrt(3 * side**2) / 255 for levels in (2, 3.05)]
    attacks = [
        pa.attacks.PGD(norm="l2", eps=eps, random_start=False, file="png") for eps in budgets
    ]
    small, large = audit(loaded, flat(100, side, side), [0], attacks).outcomes
    assert (small.status, large.status) == ("not_found", "fooled")
    assert np.linalg.norm(large.image - 100.0) / 255 <= budgets[1]


def test_one_pixel_of_a_large_photo_is_found_where_the_resizing_reads_it():
    weights = np.zeros((2, 4, 4, 3))
    weights[1, 3, 1] = 1
    loaded = pa.load_model(Linear(weights, [700, 0]), size=4, interpolation="nearest")
    [outcome] = audit(loaded, flat(0, 600, 1000), [0], "pixel-grad:file=png").outcomes
    assert [change[:2] for change in outcome.changes] == [(525, 375)]


def test_a_photo_that_saving_alone_gets_wrong_is_no_success():
    """Compression smooths the chequers that this model needs."""
    chequers = (np.indices((8, 8)).sum(0) % 2)[..., None].repeat(3, 2)
    net = Linear(np.stack([chequers - 0.5, chequers * 0]) / 48, [0, 1])
    images = (120 + np.stack([3 * chequers, 100 * chequers])).astype(np.uint8)
    result = audit(net, images, [0, 0], ["pgd:eps=1/255,file=jpeg", "fgsm:eps=1/255,file=png"])
    wrong, right = result.outcomes[:2]
    assert (wrong.status, wrong.reason) == ("already_wrong", pa.StopReason.SAVED_AGAIN)
    summary, jpeg = result.summary(), Upload("jpeg", 75)
    assert right.status == "not_found"
    assert [rate.count for rate in summary.controls.values()] == [1, 2]
    assert (summary.clean_accuracy.count, summary.accuracy[Linf(1 / 255, jpeg)].count) == (2, 1)
    assert "none, saved again as JPEG 75" in str(result)
    assert "before compression" in str(result)


def test_files_and_inputs_do_not_count_for_each_other():
    """At the input, stripes of 4 levels fool it. In a JPEG of quality 10 they do not survive."""
    stripes = np.resize([1.0, -1.0], (8, 8))[..., None].repeat(3, 2)
    net = Linear(np.stack([stripes * 0, stripes]) / stripes.size, [3, 0])
    result = audit(
        net, flat(128, 8, 8), [0], ["pgd:eps=4/255", "pgd:eps=4/255,file=jpeg,quality=10"]
    )
    facts = result.summary().as_dict()
    assert [row["count"] for row in facts["accuracy_by_eps"]] == [0]
    assert [(row["quality"], row["count"]) for row in facts["accuracy_by_file"]] == [(10, 1)]


def test_photos_of_every_kind_give_upright_files_without_metadata(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    first, second, third, fourth, fifth, _ = photos()
    first.save(tmp_path / "turned.jpg", exif=turned)
    second.convert("L").save(tmp_path / "grey.png")
    third.convert("P").save(tmp_path / "palette.gif")
    fourth.putalpha(200)
    fourth.save(tmp_path / "alpha.png")
    fifth.convert("CMYK").save(tmp_path / "cmyk.tif")
    (tmp_path / "broken.png").write_bytes(b"no picture")
    result = audit(model(), tmp_path, attacks="pgd:eps=64/255,file=png", allow_chance=True)
    found = {row["name"]: (row, Image.open(path)) for row, path in files_of(result)}
    assert len(found) == 5
    assert [name for name, _ in result.errors()] == ["broken.png"]
    assert found["turned.jpg"][1].size == first.size[::-1]
    for row, image in found.values():
        assert (image.mode, dict(image.getexif())) == ("RGB", {})
        assert serve(Path(image.filename).read_bytes()) == row.prediction != row.label


def test_a_grey_model_and_a_defence_stand_behind_the_file():
    loaded = pa.defended(pa.load_model(small_cnn(1), size=12, resize=14, channels=1), "median")
    result = audit(loaded, photos(), attacks="pgd:eps=32/255,file=jpeg", allow_chance=True)
    assert files_of(result)
    for row, path in files_of(result):
        assert result.model.classify([np.array(Image.open(path))]).argmax() == row.prediction


def test_the_standard_suite_has_file_rows_only_if_it_resizes():
    def uploads(side):
        loaded = pa.load_model(mean_above(100.5), size=4)
        result = audit(loaded, flat(100, side, side), [1], "standard", allow_chance=True)
        return [str(attack.upload) for attack in result.attacks if attack.upload]

    assert uploads(4) == []
    assert uploads(9) == ["JPEG 75"] * 4 + ["PNG"] * 4


def test_a_small_model_without_gradients_is_searched_at_its_own_resolution():
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (4, 4, 3))

    def scores(images):
        return np.stack([np.full(len(images), 3.7), ((images - 100.0) * signs).mean((1, 2, 3))], 1)

    loaded = pa.load_model(scores, size=4, interpolation="box")
    attack = "cascade:eps=4/255,file=png"
    [outcome] = audit(loaded, flat(100, 80, 120), [0], attack, allow_chance=True).outcomes
    assert outcome.status == "fooled"


def test_the_report_offers_the_very_files_first(mixed, monkeypatch):
    page = mixed.report().read_text(encoding="utf-8")
    links = re.findall(r'<a download="([^"]+)"[^>]*>([^<]+)', page)
    count = len(files_of(mixed))
    assert all("file to upload" in text for _, text in links[:count])
    assert {text for _, text in links[count:]} == {"Download PNG: the network's input"}
    shown = re.findall(r'class="fooled" src="data:image/\w+;base64,([^"]+)', page)[:count]
    assert set(map(base64.b64decode, shown)) == {path.read_bytes() for _, path in files_of(mixed)}
    monkeypatch.setattr(gallery, "_LARGEST_FILE", 0)
    linked = re.findall(r'href="\./([^"]+)', mixed.report().read_text(encoding="utf-8"))
    assert sorted(linked) == sorted(row.path for row, _ in files_of(mixed))


def test_a_resume_mends_a_cut_file_and_shards_change_nothing(tmp_path, monkeypatch):
    attack = "pgd:eps=8/255,16/255,file=jpeg,steps=5"
    whole = audit(model(), photos(), attacks=attack)
    monkeypatch.setattr(work_queue, "_PHOTO_BYTES", 0)
    part = audit(model(), photos(), attacks=attack, limit=4, out=tmp_path)
    _, path = files_of(part)[-1]
    path.write_bytes(path.read_bytes()[:-20])
    resumed = audit(model(), photos(), attacks=attack, out=tmp_path)
    assert everything(resumed, digits=5) == everything(whole, digits=5)


def test_the_judge_has_the_last_word():
    """The service needs 8 levels more than the model does."""
    judged = []

    def service(file):
        judged.append(file)
        return "bright" if np.array(Image.open(io.BytesIO(file))).mean() > 110 else "dark"

    loaded = pa.load_model(mean_above(102), size=4, classes=["dark", "bright"])
    attack = "pgd:eps=1/255,6/255,16/255,file=png,random_start=false"
    result = audit(loaded, flat(100, 9, 13), [0], attack, judge=service)
    assert [o.status for o in result.outcomes] == ["not_found", "inconclusive", "fooled"]
    assert result.outcomes[1].reason == pa.StopReason.OVERRULED
    assert result.outcomes[2].examples[0].file == judged[-1]
    assert service(judged[-1]) == "bright"
    assert "the judge service" in " ".join(str(result).split())


def test_a_judge_that_is_weaker_than_the_model_gets_the_closest_miss():
    def service(file):
        return np.array([102.0, np.array(Image.open(io.BytesIO(file))).mean()])

    loaded = pa.load_model(mean_above(120), size=4)
    result = audit(loaded, flat(100, 9, 13), [0], "apgd:eps=4/255,steps=3,file=png", judge=service)
    assert result.outcomes[0].status == "fooled"


def test_a_judge_that_fails_on_a_file_gives_an_error_and_not_robustness():
    def service(file):
        if np.array(Image.open(io.BytesIO(file))).std():
            raise ConnectionError("refused")
        return 0

    loaded = pa.load_model(mean_above(101), size=4)
    [outcome] = audit(loaded, flat(100, 9, 13), [0], "pgd:file=png", judge=service).outcomes
    assert outcome.status == "error"
    assert "in the judge service: ConnectionError: refused" in outcome.reason


@pytest.mark.parametrize(
    ("attack", "options", "words"),
    [
        ("pgd:file=png,quality=90", {}, "only a JPEG has a quality"),
        ("pgd:file=gif", {}, "'png' or 'jpeg'"),
        ("pgd:file=png", {"window": (0, 200)}, "8-bit files"),
        ("pgd", {"judge": serve}, "no attack makes any"),
        ("pgd:file=png", {"judge": "serve"}, "as in serve.py:predict"),
        ("pgd:file=png", {"judge": lambda file: (serve(file) + 1) % 4}, "on 0 of 6 clean photos"),
        ("pgd:file=png", {"judge": lambda file: {"class": 1}}, "neither a class number nor a name"),
        ("pgd:file=png", {"judge": lambda file: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_bad_input_is_refused_before_any_work(attack, options, words):
    with pytest.raises(pa.InputError, match=words):
        audit(model(), photos(), attacks=attack, **options)


def test_the_command_takes_a_judge_and_a_resume_needs_the_same_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for index, photo in enumerate(photos()):
        photo.save(f"photos/{index}.png")
    Path("net.py").write_text("from toys import small_cnn")
    Path("serve.py").write_text(code := "def predict(file):\n    return 0\n")
    command = "run net.py:small_cnn photos --size 12 --resize 14 --allow-chance --out run "
    command += "-a fgsm:eps=32/255,file=jpg"
    assert main([*command.split(), "--judge", "serve.py:predict"]) == 0
    assert not files_of(pa.open_run("run"))
    assert "--judge serve.py:predict" in Path("run/report.html").read_text(encoding="utf-8")
    assert main(command.split()) == 2
    Path("serve.py").write_text(code.replace("0", "1 + 0"))
    assert main([*command.split(), "--judge", "serve.py:predict"]) == 2
    assert "other judge's code" in capsys.readouterr().err


def test_transfer_puts_files_through_the_targets_own_geometry(mixed):
    pairs = {pair.attack: pair for pair in pa.transfer(mixed, model(), progress=False).pairs}
    for attack in ("pgd:eps=16/255,file=jpeg", "pgd:eps=16/255,file=png", "pgd:eps=16/255"):
        assert (pairs[attack].transfer.value, pairs[attack].wrong_when_clean.value) == (1, 0)


def test_the_other_studies_are_right_or_refuse(mixed, tmp_path):
    assert "L-inf 16/255 in a PNG file" in [row.change for row in pa.compare(mixed, mixed).rows]
    assert not pa.inspect_run(mixed, "pgd:eps=16/255,file=png").findings
    with pytest.raises(pa.InputError, match="compression"):
        pa.inspect_run(mixed, "pgd:eps=16/255,file=jpeg")
    found = pa.defend(mixed, defences="median", detectors=[], limit=2, progress=False)
    assert {row.attack for row in found.rows} == {"pgd:eps=16/255"}
    assert "file attacks were left out" in " ".join(found.notes)
    with pytest.raises(pa.InputError, match="not on files"):
        pa.defend(mixed, attacks="pgd:file=png")
    with pytest.raises(pa.InputError, match="drop the file option"):
        pa.harden(model(), photos(), attack="pgd:file=png", out=tmp_path / "new.safetensors")
    assert ".jpg,jpeg," in mixed.export(tmp_path / "rows.csv").read_text()
