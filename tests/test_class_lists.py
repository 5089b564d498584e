"""Class names as models are published with them, and as people save them."""

import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from toys import audit, flat

import pixelaudit as pa
from pixelaudit.models.class_lists import read_classes
from pixelaudit.models.imagenet import imagenet_classes

NAMES = ("tench", "café", "great white")


def read(text, folder, name="classes.txt", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return read_classes(str(folder / name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "tench\r\ncafé\r\n\r\ngreat white\r\n",
        "tench, café, great white\n",
        '"tench";"café";"great white";;',
        "0 tench\n1 café\n2 great\xa0white",
        "2: great white\n0: tench\n1: café",
        "1. tench\n2. café\n3. great white",
        "café 1\ntench 0\ngreat white 2",
        "sep=;\nid;name\n1;café\n0;tench\n2;great white\n;",
        "Our classes,\nname,index\ntench,0\ncafé,1\ngreat white,2",
        "name\ntench\ncafé\ngreat white",
        '# by hand\ntench,,\ncafé,,\n"great white",,',
        "n01440764 tench, Tinca tinca\nn01443537 café\nn01484850 great white, man-eater",
        "{0: 'tench',\n 2: 'great white', 1: 'café'}",
        '["tench", "café", "great white"]',
        '{"great white": 2, "tench": 0, "café": 1}',
        '{"size": 3, "id2label": {"0": "tench", "1": "café", "2": "great white"}}',
        '{"1": ["n01443537", "café"], "0": ["n01440764", "tench"], '
        '"2": ["n01484850", "great white"]}',
    ],
)
def test_each_form_gives_the_same_names(text, encoding, tmp_path):
    assert read(text, tmp_path, encoding=encoding).names == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("20 mph", "50 mph"),
        ("1 star", "2 stars", "3 stars"),
        ("Grade 1", "Grade 0"),
        ("3", "1", "2"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus"),
        ("n01440764", "n01443537"),
    ],
)
def test_names_that_look_like_more_stay_whole(names, tmp_path):
    assert read("\n".join(names), tmp_path).names == names


@given(st.permutations(range(12)), st.sampled_from([" ", ": ", ",", "\t", ";"]), st.integers(0, 1))
def test_numbers_decide_the_order(tmp_path_factory, order, separator, first):
    text = "\n".join(f"{index + first}{separator}class {'abcdefghijkl'[index]}" for index in order)
    names = read(text, tmp_path_factory.mktemp("classes")).names
    assert names == tuple(f"class {letter}" for letter in "abcdefghijkl")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 ant\n2 bee\n3 cat", "do not count its 3 classes"),
        ("0,ant\n1,bee\n1,cat", "do not count"),
        ("0,1,ant\n1,0,bee", "two columns"),
        ('{"0": "ant", "1": ', "not a list or a mapping"),
        ("Ours\n0 ant\n1 bee", "most of its classes, but not 'Ours'"),
        ("ant", "two or more"),
        ("<!DOCTYPE html>\n<html>\n", "web page"),
    ],
)
def test_an_unclear_list_is_refused(text, cause, tmp_path):
    with pytest.raises(pa.InputError, match=cause):
        read(text, tmp_path)


def labels_of(folders, root, outputs, classes):
    for folder in folders:
        (root / "data" / folder).mkdir(parents=True)
        Image.fromarray(flat(9)[0]).save(root / "data" / folder / "a.png")
    model = pa.load_model(
        lambda x: np.tile(-np.arange(outputs * 1.0), (len(x), 1)), classes=classes
    )
    result = audit(model, root / "data", attacks="random:queries=1", allow_chance=True)
    return [outcome.label for outcome in result.outcomes]


@pytest.mark.parametrize(("outputs", "labels"), [(1000, [1, 281]), (1001, [2, 282])])
def test_a_background_counts_only_if_the_model_has_one(outputs, labels, tmp_path):
    (path := tmp_path / "names.json").write_text(
        json.dumps(["background", *imagenet_classes().names])
    )
    assert labels_of(["n01443537", "n02123045"], tmp_path, outputs, path) == labels


def test_a_folder_from_macos_matches_its_name(tmp_path):
    assert labels_of([unicodedata.normalize("NFD", "café")], tmp_path, 3, NAMES) == [1]
