"""The check of the model and the data: what it stops, and what it must let through."""

import numpy as np
import pytest
import torch
from architectures import Apply
from PIL import Image
from torch import nn
from toys import Counting, Linear, audit, flat, immovable, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main

QUICK = "random:queries=1"


def after(net, step):
    return nn.Sequential(net, Apply("", step))


def trained_on_grey_levels():
    """Its bias decides, unless it gets 0..255."""
    net = small_cnn()
    return nn.Sequential(Apply("", lambda x: x / 255), net)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: immovable, "whatever it is shown"),
        (trained_on_grey_levels, "scale[ =]255"),
        (lambda: after(small_cnn(), lambda z: z.topk(3).values), "sorted, as from topk"),
        (lambda: after(small_cnn(), lambda z: z.topk(3)), "output[-_]name"),
        (lambda: after(small_cnn(), lambda z: 100 * (z[:, 0] / 99).sigmoid()), "one output ran"),
        (lambda: after(small_cnn(), lambda z: z[:, 0].sigmoid().sigmoid()), "one output ran"),
        (lambda: after(small_cnn(), lambda z: z.softmax(0)), "output[ =].?sigmoids"),
        (
            lambda: pa.load_model(after(small_cnn(), lambda z: z.softmax(0)), output="sigmoids"),
            "wrong axis",
        ),
    ],
)
def test_a_model_whose_answer_never_moves_is_stopped(model, cause, tmp_path):
    with pytest.raises(pa.InputError, match=cause):
        audit(model(), noise(20), attacks=QUICK, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_it_gives_status_2_where_it_would_have_passed_a_gate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", noise(3))
    (tmp_path / "m.py").write_text("from toys import immovable\ndef model(): return immovable")
    assert main(["run", "m.py:model", "x.npy", "--fail-under", "95%"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "--allow-chance" in line


def test_the_map_and_transfer_stop_for_such_a_model_too():
    with pytest.raises(pa.InputError, match="whatever it is shown"):
        pa.pixel_map(immovable, noise(1), progress=False)
    run = audit(small_cnn(classes=3), noise(4), attacks="fgsm")
    with pytest.raises(pa.InputError, match="whatever it is shown"):
        pa.transfer(run, immovable, progress=False)


def pattern_detector():
    """Class 1 takes most of 108 values to be on their own side of grey, which no probe has."""
    signs = np.random.default_rng(1).choice([-1, 1], (6, 6, 3))
    weights = np.stack([0 * signs, signs])
    return Linear(weights, [128.0 * signs.sum() + 108 * 28, 0])


@pytest.mark.parametrize("labels", [None, [0] * 12])
@pytest.mark.parametrize("has_gradients", [True, False])
def test_a_sound_model_runs_on_images_of_one_class(labels, has_gradients):
    model = pa.load_model(pattern_detector())
    model = model if has_gradients else model.raw
    result = audit(model, flat(128, count=12), labels, QUICK)
    assert result.summary().clean_accuracy.count == 12


def answering(pairs, classes=2):
    """A model, images and labels, with `pairs[label, answer]` images of each kind."""
    labels, answers = np.array([pair for pair, count in pairs.items() for _ in range(count)]).T
    images = noise(len(labels), 2, 2)
    images[:, 0, 0, 0] = answers

    def model(batch):
        return np.eye(classes)[batch[:, 0, 0, 0] % classes] * 5 - 1

    return model, images, labels


def ten_classes(changes):
    return {(label, label): 10 for label in range(10)} | changes


@pytest.mark.parametrize(
    ("pairs", "classes", "cause"),
    [
        ({(0, 0): 88, (1, 0): 12}, 2, "88 of 100.*commonest class.*always answers class 0"),
        ({(0, 0): 2990, (1, 0): 10}, 2, "commonest class"),
        ({(0, 0): 16, (1, 0): 4}, 2, "commonest class"),
        ({(0, 1): 3, (1, 2): 3, (2, 0): 2}, 3, "0 of 8"),
        ({(4, 1): 6}, 10, "0 of 6"),
        ({(0, 0): 2, (0, 1): 48, (1, 0): 49, (1, 1): 1}, 2, "3 of 100.*are swapped"),
        ({(0, 0): 25, (0, 1): 25, (1, 0): 25, (1, 1): 25}, 2, "near chance"),
        (ten_classes({(1, 1): 1, (1, 2): 9, (2, 2): 0, (2, 1): 8, (2, 5): 2}), 10, "swapped"),
        (ten_classes({(3, 3): 0, (3, 7): 30}), 10, "images of '3' for '7'"),
    ],
)
def test_a_model_that_does_not_agree_with_the_labels_is_stopped(pairs, classes, cause):
    with pytest.raises(pa.InputError, match=cause):
        audit(*answering(pairs, classes), QUICK)
    went_on = audit(*answering(pairs, classes), QUICK, allow_chance=True)
    assert "went on although" in went_on.summary().notes[0]


@pytest.mark.parametrize(
    ("pairs", "classes"),
    [
        ({(0, 0): 7, (0, 1): 3, (1, 0): 3, (1, 1): 7}, 2),
        ({(0, 0): 58, (0, 1): 42, (1, 0): 42, (1, 1): 58}, 2),
        ({(0, 0): 800, (0, 1): 150, (1, 0): 10, (1, 1): 40}, 2),  # below the commonest class's 95%
        ({(0, 0): 88, (1, 0): 8, (1, 1): 4}, 2),
        ({(0, 0): 97, (1, 0): 2, (1, 1): 1}, 2),
        ({(1, 1): 20, (1, 0): 25}, 2),
        ({(0, 1): 1}, 2),
        ({(a, b): 6 if a == b else 2 for a in range(10) for b in range(10)}, 10),
        ({(a, (a + step) % 100): 1 for a in range(100) for step in range(12)}, 100),
        ({(a, a if a % 5 else a + 1): 3 for a in range(200)}, 200),
    ],
)
def test_a_weak_or_unbalanced_but_real_classifier_runs_without_a_note(pairs, classes):
    summary = audit(*answering(pairs, classes), QUICK).summary()
    assert summary.clean_accuracy.count == sum(n for (a, b), n in pairs.items() if a == b)
    assert not any("chance" in note or "although" in note for note in summary.notes)


def test_labels_that_come_with_their_images_are_checked_too():
    model, images, labels = answering({(0, 0): 290, (1, 0): 10})
    with pytest.raises(pa.InputError, match="commonest class"):
        audit(model, list(zip(images, labels, strict=True)), attacks=QUICK)


def test_a_folder_whose_name_sorts_into_another_place_is_found(tmp_path):
    model, images, labels = answering({(label, label): 10 for label in range(4)}, classes=4)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        folder = tmp_path / ["airplane", "car", "bird", "cat"][label]
        folder.mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    with pytest.raises(pa.InputError, match=r"'bird' and 'car' are swapped.*classes="):
        audit(model, tmp_path, attacks=QUICK)
    named = pa.load_model(model, classes=["airplane", "car", "bird", "cat"])
    assert audit(named, tmp_path, attacks=QUICK).summary().clean_accuracy.count == 40


def test_the_run_reuses_the_answers_of_the_check():
    scores, images, labels = answering({(0, 0): 30, (0, 1): 20, (1, 0): 20, (1, 1): 30})
    audit(model := Counting(scores), images, labels, QUICK)
    seen = [image.tobytes() for batch in model.batches for image in batch]
    assert [seen.count(image.tobytes()) for image in images[1:]] == [1] * 99


def test_the_check_leaves_the_global_generator_alone():
    model, state = pattern_detector(), torch.get_rng_state()
    audit(model, flat(128), attacks=QUICK)
    assert torch.get_rng_state().equal(state)
