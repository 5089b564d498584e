"""The report's figures, and the page itself in a real browser."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from toys import audit, everything, graded, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.report import gallery
from pixelaudit.report.repeat import repeating

NAMES = ["<script>alert(1)</script>", "../x", "=1+1", '"><img src=x> $a^{$ 猫']
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    photos = tmp_path_factory.mktemp("photos")
    for index, image in enumerate(noise(30)):
        Image.fromarray(image).save(photos / f"<img src=x>[bold]{index}..png")
    model = pa.load_model(small_cnn(), classes=NAMES)
    attacks = ["pixel:queries=100", "pixel:target=../x,pixels=3,queries=100", "pgd:eps=8/255"]
    found = audit(model, photos, attacks=attacks, out=tmp_path_factory.mktemp("run"))
    pa.transfer(found, small_cnn(seed=1), progress=False)
    pa.inspect_run(found, "pgd")
    pa.defend(found, defences=["median"], detectors=[], limit=4, progress=False)
    pa.compare(audit(small_cnn(seed=1), photos, attacks="pixel:queries=50"), found)
    found.report()
    return found


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)


@pytest.fixture
def page(browser, result):
    """Fails its test on any console error, dialog or request."""
    page, events, address = browser.new_page(), [], (result.folder / "report.html").as_uri()
    for event in ("console", "pageerror", "dialog"):
        page.on(event, events.append)
    page.on("request", lambda r: r.url.startswith(("data:", address)) or events.append(r.url))
    page.goto(address)
    yield page
    page.close()
    assert events == []


def shown(page, key):
    while page.locator("#more").is_visible():
        page.locator("#more").click()
    return page.locator(".card").evaluate_all(f"cards => cards.map(card => card.dataset.{key})")


def test_the_filters_and_orders_work(page, result):
    rows = result.to_frame().query("status == 'fooled'")
    assert len(shown(page, "label")) == len(rows) > 24
    page.get_by_label("True class").select_option(label=NAMES[0])
    assert shown(page, "name") == [NAMES[0]] * (rows.label == 0).sum()
    page.get_by_label("True class").select_option(label="all")
    page.locator("[name=attack]").select_option("pgd:eps=8/255")
    page.get_by_label("Order").select_option("surest")
    expected = sorted(rows.query("attack == 'pgd:eps=8/255'").confidence, reverse=True)
    assert list(map(float, shown(page, "confidence"))) == pytest.approx(expected, abs=1e-4)
    page.locator("#least").fill("50")
    assert len(shown(page, "label")) == sum(value >= 0.5 for value in expected) < len(expected)


def test_the_keyboard_downloads_the_very_example(page, result):
    page.get_by_label("Order").focus()
    page.keyboard.press("Tab")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    [stored] = result.folder.glob(f"examples/1-*/{download.value.suggested_filename}")
    assert np.array_equal(Image.open(download.value.path()), Image.open(stored))
    assert (
        page.locator(".fooled").first.evaluate("i => getComputedStyle(i).imageRendering")
        == "pixelated"
    )


def test_names_stay_text(page, result):
    text = page.locator("body").text_content()
    assert all(name in text for name in NAMES)
    assert (page.locator("script").count(), page.locator("img[src=x]").count()) == (1, 0)
    assert all(path.name.startswith("000") for path in result.folder.glob("examples/*/*"))
    assert "<script" not in result._repr_html_()


def test_later_measurements_appear(page):
    assert page.locator("nav a").all_text_contents() == [
        *("Plots", "Examples", "Attacks", "Transfer", "Pixels", "Defences", "Comparisons"),
        "Run",
    ]
    assert page.locator(".plot svg").count() == 6


def test_it_fits_a_phone_and_follows_dark_mode(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    ink = page.locator(".plot text").first.evaluate("text => getComputedStyle(text).fill")
    assert ink == "rgb(255, 255, 255)"


def test_the_first_lines_answer_the_question_and_the_pixel_is_ringed():
    result = audit(*graded(), "pixel:queries=1000")
    page = result.report().read_text(encoding="utf-8")
    for html in (page, result._repr_html_()):
        assert "It gets <strong>80.0%</strong> of 5 images right." in html
        assert "With 1 pixel changed, it gets at most <strong>60.0%</strong>." in html
        assert "14.7 to 94.7%" in html
        assert "up to 1,000 queries for each image" in html
    [(row, column, _, _)] = result.outcomes[0].changes
    assert f'class="ring" cx="{column + 0.5}" cy="{row + 0.5}"' in page


def test_the_figures_hold_the_runs_numbers():
    result = audit(*graded(), ["corners", "corners:pixels=2"])
    axes = {name: figure.axes[0] for name, figure in result.figures().items()}
    assert axes["accuracy-pixels"].lines[0].get_xydata().tolist() == [[0, 0.8], [1, 0.6], [2, 0.4]]
    assert [line.get_ydata()[-1] for line in axes["queries"].lines] == [0.25, 0.5]
    assert axes["class-pairs"].collections[0].get_array().filled(0).tolist() == [[0, 1], [0, 0]]
    assert axes["weakest-classes"].get_yticklabels()[0].get_text() == "0  1/4"
    places = axes["winning-pixels"].images[0].get_array()
    [(row, column, _, _)] = result.outcomes[0].changes
    assert (places.sum(), places[row, column] >= 1) == (2, True)
    assert axes["queries"].figure._repr_png_().startswith(b"\x89PNG")


def test_the_gallery_keeps_to_its_size_and_has_every_attack(result, monkeypatch):
    monkeypatch.setattr(gallery, "_MOST_BYTES", 12_000)
    cards = list(gallery.cards_of(result.store))
    assert len(cards) == len({(card.outcome.attack, card.outcome.label) for card in cards}) == 4
    assert len({card.outcome.attack for card in cards}) == 3


def test_the_command_in_the_report_repeats_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my m.py").write_text("from toys import small_cnn\n")
    np.save("x.npy", noise(9, 16, 16))
    np.save("y.npy", np.arange(9) % 4)
    options = "--labels y.npy --size 12 --mean 0.1,0,0 --bgr --classes a,b,c,d --defence bit-depth"
    options += " -a pixel:target=b,queries=50 -a fgsm --seed 3 --limit 8 --evaluator dense --out a"
    options += " --allow-chance"
    assert main(["run", "my m.py:small_cnn", "x.npy", *options.split()]) == 0
    command = repeating(pa.open_run("a").store)
    assert str(tmp_path) not in command
    assert main([*shlex.split(command)[1:], "--out", "b"]) == 0
    assert everything(pa.open_run("b")) == everything(pa.open_run("a"))
    assert pa.open_run("b").info.identity == pa.open_run("a").info.identity


def test_the_command_leaves_out_what_a_factory_does_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "import pixelaudit as pa, toys\nbuild = lambda: pa.defended(toys.small_cnn(), 'jpeg')\n"
    Path("m.py").write_text(code)
    np.save("x.npy", noise(1))
    command = repeating(audit("m.py:build", "x.npy", attacks="fgsm").store)
    assert (
        command == "pixelaudit run m.py:build x.npy -a fgsm:eps=8/255 --seed 0 --precision float32"
    )


def test_deleted_pictures_leave_the_figures():
    result = audit(*graded())
    shutil.rmtree(result.folder / "examples")
    assert "at most <strong>60.0%" in result.report().read_text(encoding="utf-8")
