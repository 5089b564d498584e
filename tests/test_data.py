import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from toys import audit, constant, flat, noise

import pixelaudit as pa
from pixelaudit.data import open_data
from pixelaudit.data.files import read_image

IMAGES = noise(4, 5, 7)


def contents(dataset):
    return np.stack([dataset.read(index) for index in range(len(dataset))])


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


@pytest.mark.parametrize(
    "array",
    [
        IMAGES,
        list(IMAGES),
        IMAGES.astype(np.int64),
        IMAGES.astype(np.float32),
        IMAGES / 255 - 3e-8,
        (IMAGES / 255).astype(np.float16),
        IMAGES.transpose(0, 3, 1, 2),
    ],
    ids=["uint8", "list", "int64", "0..255", "0..1 with dust", "half", "channels first"],
)
def test_arrays_in_any_clear_form_give_the_same_pixels(array):
    assert np.array_equal(contents(open_data(array)), IMAGES)


def test_grey_stacks_and_single_images():
    assert np.array_equal(contents(open_data(IMAGES[..., 0])), IMAGES[..., :1])
    assert np.array_equal(contents(open_data(IMAGES[0])), IMAGES[:1])


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        ((IMAGES / 255 - 0.5) * 4, None, "runs from -2 to"),
        (IMAGES / 100, None, "neither 0..1 nor 0..255"),
        (IMAGES * np.nan, None, "nan"),
        (IMAGES.reshape(4, -1), None, "has shape"),
        (IMAGES[:0], None, "no images"),
        (noise(2, 5, 7, 4), None, "1 or 3 channels"),
        ([IMAGES[0], IMAGES[0, :2]], None, "not one array"),
        (IMAGES, [0, 1], "4 images"),
        (IMAGES, [0, 1, 0.5, 1], "whole numbers"),
        (IMAGES, [1, 2, 3, 3], "count from 1"),
        (IMAGES, [0, 1, -1, 1], "from -1 to 1"),
    ],
)
def test_unclear_arrays_are_refused(images, labels, message):
    with pytest.raises(pa.InputError, match=message):
        audit(constant, images, labels)


@pytest.mark.parametrize(
    "keys", [("images", "labels"), ("X", "y"), ("x_test", "y_test"), ("arr_0", "arr_1")]
)
@pytest.mark.parametrize("labels", [[2, 0, 1, 1], [[2], [0], [1], [1]], np.eye(3)[[2, 0, 1, 1]]])
def test_npz(keys, labels, tmp_path):
    np.savez(tmp_path / "set.npz", **dict(zip(keys, (IMAGES, labels), strict=True)))
    dataset = open_data(tmp_path / "set.npz")
    assert np.array_equal(contents(dataset), IMAGES)
    assert dataset.labels.tolist() == [2, 0, 1, 1]


def test_npz_labels_are_never_dropped_and_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "odd.npz", images=IMAGES, truth=[0, 1, 2, 0])
    np.savez(tmp_path / "pickled.npz", images=np.array([{}], object))
    with pytest.raises(pa.InputError, match="'truth'"):
        open_data(tmp_path / "odd.npz")
    with pytest.raises(pa.InputError, match="not a readable"):
        open_data(tmp_path / "pickled.npz")


def test_cifar_batches(tmp_path):
    images = noise(3, 32, 32)
    records = np.column_stack([np.uint8([3, 9, 0]), images.transpose(0, 3, 1, 2).reshape(3, -1)])
    records[:2].tofile(tmp_path / "data_batch_1.bin")
    records[2:].tofile(tmp_path / "data_batch_2.bin")
    assert np.array_equal(contents(open_data(tmp_path)), images)
    records[1:].tofile(tmp_path / "test_batch.bin")
    result = audit(
        lambda x: np.tile(np.arange(10.0), (len(x), 1)),
        tmp_path,
        attacks="random:queries=1",
        allow_chance=True,
    )
    assert [result.info.class_name(o.label) for o in result.outcomes] == ["truck", "airplane"]
    backwards = pa.load_model(
        lambda x: np.eye(10)[[0] * len(x)], classes=result.info.class_names[::-1]
    )
    assert [
        o.label
        for o in audit(backwards, tmp_path, attacks="random:queries=1", allow_chance=True).outcomes
    ] == [
        0,
        9,
    ]
    (tmp_path / "test_batch.bin").write_bytes(records.tobytes()[:-1])
    with pytest.raises(pa.InputError, match="not a CIFAR-10"):
        open_data(tmp_path)


def test_files_are_read_as_a_viewer_shows_them(tmp_path):
    [image], exif = noise(1, 4, 6), Image.Exif()
    exif[0x0112] = 6
    clear = np.dstack([image, np.zeros((4, 6), np.uint8)])
    expected = {
        save(tmp_path / "png.JPEG", image, format="PNG"): image,
        save(tmp_path / "turned.png", image, exif=exif): np.rot90(image, -1),
        save(tmp_path / "palette.png", Image.fromarray(image).quantize(256)): image,
        save(tmp_path / "cmyk.tif", Image.fromarray(image).convert("CMYK")): image,
        save(tmp_path / "clear.png", clear): np.full_like(image, 255),
        save(tmp_path / "deep.png", image[..., 0].astype(np.uint16) * 257): image[..., :1],
    }
    for path, pixels in expected.items():
        assert np.array_equal(read_image(path), pixels), path.name


def test_a_broken_file_is_listed_and_the_rest_finish(tmp_path):
    save(tmp_path / "a.png", IMAGES[0, ..., 0])
    save(tmp_path / "c.png", noise(1, 9, 9)[0])
    (tmp_path / "b.png").write_bytes((tmp_path / "c.png").read_bytes()[:80])
    for junk in (".DS_Store", "._a.png", "notes.txt"):
        (tmp_path / junk).write_text("junk")
    with pytest.raises(pa.InputError, match=r"a\.png is 5x7 and \w\.png is 9x9"):
        audit(constant, tmp_path)
    result = audit(pa.load_model(constant, size=6), tmp_path, attacks="random:queries=5")
    assert [(o.name, o.status) for o in result.outcomes] == [
        ("a.png", "inconclusive"),
        ("b.png", "error"),
        ("c.png", "inconclusive"),
    ]
    assert result.info.size == [6, 6, 3]
    assert "predictions stand in" in str(result)


def labels_of(folders, root, **options):
    for folder in folders:
        save(root / folder / "image.png", IMAGES[0])
    model = pa.load_model(constant, **options)
    return [o.label for o in audit(model, root, attacks="random:queries=1").outcomes]


@pytest.mark.parametrize(
    ("folders", "classes", "labels"),
    [
        (["ant", "bee", "cat"], None, [0, 1, 2]),
        (["Ant", "bee", "sea_cow"], ["sea cow", "ant", "bee"], [1, 2, 0]),
        (["bee/deeper"], ["cat", "ant", "bee"], [2]),
        (["0", "2"], None, [0, 2]),
    ],
)
def test_class_folders(folders, classes, labels, tmp_path):
    assert labels_of(folders, tmp_path, classes=classes) == labels


@pytest.mark.parametrize(
    ("folders", "classes", "message"),
    [
        (["ant", "cat"], None, "give its class names in order"),
        (["ant", "bees"], ["cat", "ant", "bee"], "did you mean 'bee'"),
        (["1", "2", "3"], None, "count from 1"),
        (["train/a", "val/a", "test/a"], None, "splits and not classes"),
        (["ant", "."], None, "images of its own"),
    ],
)
def test_class_folders_that_cannot_be_matched_are_refused(folders, classes, message, tmp_path):
    with pytest.raises(pa.InputError, match=message):
        labels_of(folders, tmp_path, classes=classes)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 100), st.integers(0, 9))
def test_limit_gives_each_class_its_share(sizes, limit, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    dataset = open_data(flat(0, 2, 2, count=len(labels)), labels)
    picked = dataset.sample(limit, seed)
    assert picked == sorted(set(picked)) == dataset.sample(limit, seed)
    assert dataset.sample(limit, seed, including=picked[::2]) == picked
    assert len(picked) == min(limit, len(labels))
    shares = np.array(sizes) * len(picked) / len(labels)
    assert np.abs(np.bincount(labels[picked], minlength=len(sizes)) - shares).max() < 1


def test_limit_follows_the_seed():
    runs = [audit(constant, noise(50), attacks="random:queries=1", limit=5, seed=s) for s in (0, 1)]
    first, second = ([outcome.index for outcome in run.outcomes] for run in runs)
    assert len(first) == len(second) == 5
    assert first != second


@pytest.mark.parametrize("out", ["out", "runs/first"])
def test_a_run_saved_among_the_classes_is_not_one(out, tmp_path):
    labels_of(["a", "b", "c"], tmp_path)
    audit(lambda x: x[:, 0, 0] + 0.5, tmp_path, attacks="corners", out=tmp_path / out)
    assert labels_of([], tmp_path) == [0, 1, 2]


@given(st.integers(1, 6), st.integers(1, 30), st.integers(0, 99))
def test_a_larger_sample_of_even_classes_holds_a_smaller_one(classes, limit, seed):
    dataset = open_data(noise(classes * 7, 1, 1), np.arange(classes * 7) % classes)
    assert set(dataset.sample(limit, seed)) <= set(dataset.sample(limit + 1, seed))
