"""Tables of labels as data sets are published with them."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from toys import audit, flat

import pixelaudit as pa
from pixelaudit.cli.main import main


def reddest(images):
    return images.mean((1, 2))


def folder(root, table, name="labels.csv", files=("im7", "im800", "im801")):
    """A red, a green and a blue image."""
    for file, colour in zip(files, np.eye(3, dtype="u1") * 200, strict=True):
        Image.fromarray(flat(1)[0] * colour).save(root / f"{file}.png")
    (root / name).write_text(table)
    return root


def labels_of(root, classes="red,green,blue", **options):
    model = pa.load_model(reddest, classes=classes)
    return [o.label for o in audit(model, root, attacks="random:queries=1", **options).outcomes]


@settings(max_examples=15)
@given(
    st.randoms(use_true_random=True),
    st.sampled_from(["", "id,label\n", "Bild,Art\n"]),
    st.sampled_from(["im", ""]),
)
def test_a_table_for_a_larger_set(tmp_path_factory, random, header, stem):
    rows = [f"{stem}{number},{number % 9}" for number in range(1000)]
    random.shuffle(rows)
    files = [f"{stem}{number}" for number in (10, 800, 801)]
    root = folder(tmp_path_factory.mktemp("set"), header + "\n".join(rows), files=files)
    dataset = pa.open_data(root)
    assert dataset.labels.tolist() == [1, 8, 0]
    assert any("997 of the table's rows" in note for note in dataset.notes)


def test_a_misspelt_name_is_not_taken_for_a_larger_set(tmp_path):
    with pytest.raises(pa.InputError, match=r"line 3: there is no image 'im8000'"):
        pa.open_data(folder(tmp_path, "id,label\nim7,0\nim8000,1\nim801,2"))


def test_labels_from_one(tmp_path, capsys):
    root = folder(tmp_path, "ImageId,TrueLabel,TargetClass\nim7,1,2\nim800,2,3\nim801,3,1")
    with pytest.raises(pa.InputError, match="first_label=1"):
        labels_of(root)
    assert labels_of(root, first_label=1) == [0, 1, 2]
    with pytest.raises(pa.InputError, match="below first_label=2"):
        labels_of(root, first_label=2)
    (root / "net.py").write_text("def build():\n    return lambda x: x.mean((1, 2))")
    command = ["run", f"{root}/net.py:build", str(root), "-a", "corners", "--out", f"{root}/run"]
    assert main(command) == 2
    assert "say --first-label 1" in capsys.readouterr().err
    assert main([*command, "--first-label", "1"]) == 0
    assert "--first-label 1" in (root / "run/report.html").read_text()


def test_the_first_label_applies_to_every_source_of_numbers(tmp_path):
    images = flat(0, count=2)
    assert pa.open_data(images, np.uint8([1, 3]), first_label=1).labels.tolist() == [0, 2]
    assert pa.open_data(list(zip(images, [1, 3], strict=True)), first_label=1).read_label(1) == 2
    for name in ("10", "2"):
        (tmp_path / name).mkdir()
        Image.fromarray(images[0]).save(tmp_path / name / "a.png")
    assert pa.open_data(tmp_path, first_label=1).labels.tolist() == [9, 1]
    for labels in (None, ["ant", "bee"], np.eye(2)):
        with pytest.raises(pa.InputError, match="labels that are numbers"):
            pa.open_data(images, labels, first_label=1)


RECORDS = [{"file_name": f"im{n}.png", "label": k} for k, n in enumerate((7, 800, 801))]


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("labels.csv", "ImageId,PredictionString\nim7,red 85 1 499 272 \n"
         "im800,green 1 2 3 4 green 5 6 7 8\nim801,blue"),
        ("labels.csv", "image,blue,red,green\nim7,0.0,1.0,0.0\nim800,0,0,1\nim801,1,,"),
        ("labels.csv", "file;fold;label_red;label_green;label_blue\nim7;3;True;False;False\n"
         "im800;1;False;True;False\nim801;0;False;False;True"),
        ("metadata.jsonl", "\r\n".join(map(json.dumps, RECORDS)) + "\n\n"),
        ("truth.json", json.dumps(RECORDS)),
        ("truth.json", '{"im7.png": "red", "im800.png": ["green"], "im801.png": "blue"}'),
    ],
)  # fmt: skip
def test_each_form_gives_the_same_labels(name, table, tmp_path):
    labels = tmp_path / name if name.startswith("truth") else None
    assert labels_of(folder(tmp_path, table, name), labels=labels) == [0, 1, 2]


def test_columns_give_their_order_to_a_model_without_names(tmp_path):
    root = folder(tmp_path, "image,red,green,blue\nim7,1,0,0\nim800,0,1,0\nim801,0,0,1")
    assert labels_of(root, classes=None) == [0, 1, 2]
    assert pa.open_data(root, "green").labels.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("name", "table", "cause"),
    [
        ("labels.csv", "image,male,female,finding\nim7,1,0,a\nim800,0,1,b", "say which"),
        ("labels.csv", "id,label\nim7,red 1 2 3 4 green 5 6 7 8", "boxes are of 2 classes"),
        ("metadata.jsonl", '{"file_name": "im7.png", "label": [0, 1]}', "not one label"),
        ("metadata.jsonl", '{"file_name": "im7.png", "label": 0}\n{"file', "line 2: this is not"),
    ],
)
def test_what_is_not_one_label_is_refused(name, table, cause, tmp_path):
    with pytest.raises(pa.InputError, match=cause):
        pa.open_data(folder(tmp_path, table, name))


def test_captions_are_not_labels(tmp_path):
    root = folder(tmp_path, '{"file_name": "im7.png", "text": "a red square"}', "metadata.jsonl")
    assert not pa.open_data(root).has_labels


@pytest.mark.parametrize(("row", "ones"), [("1,1,0", 2), ("0,0,0", 0)])
def test_a_model_that_answers_one_class_refuses_a_row_with_none_or_several(tmp_path, row, ones):
    root = folder(tmp_path, f"image,red,green,blue\nim7,1,0,0\nim800,{row}")
    with pytest.raises(pa.InputError, match=f"im800.png has a 1 for {ones} classes"):
        labels_of(root)
