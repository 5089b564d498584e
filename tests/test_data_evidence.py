"""Depth, files and labels are read by evidence and said, or else refused."""

import io
import struct
import zlib

import numpy as np
import pyarrow
import pytest
import tifffile
from PIL import Image
from pyarrow import parquet

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, UnreadableError
from pixelaudit.data import Dataset, open_data
from pixelaudit.data.labels import match_labels
from pixelaudit.data.pairs import open_pairs

COLOUR = np.random.default_rng(0).integers(0, 256, (4, 6, 8, 3), np.uint8)
GREY = COLOUR[..., :1]


def deepened(images, bits=12, dtype=np.uint16):
    return np.rint(images * ((2**bits - 1) / 255)).astype(dtype)


def contents(dataset):
    return np.stack([dataset.read(index) for index in range(len(dataset))])


def said(dataset):
    return " ".join(dataset.notes)


def png(image):
    """Pillow cannot write 16-bit colour."""

    def chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    height, width, channels = image.shape
    kind = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBBBBB", width, height, 8 * image.itemsize, kind, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(image.dtype.newbyteorder(">")).tobytes() for row in image)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def tiff(image, **options):
    tifffile.imwrite(file := io.BytesIO(), image.squeeze(), **options)
    return file.getvalue()


def pnm(image, white=65535):
    header = f"P{5 if image.shape[2] == 1 else 6} {image.shape[1]} {len(image)} {white}\n"
    return header.encode() + image.astype(">u2").tobytes()


def encoded(image, kind, **options):
    Image.fromarray(image.squeeze()).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def folder(root, images=COLOUR, encode=png):
    return write(root, {f"{number}.png": encode(image) for number, image in enumerate(images)})


def write_parquet(path, images=COLOUR, **columns):
    parquet.write_table(pyarrow.table({"image": list(map(png, images)), **columns}), path)
    return path


ENCODERS = {
    "png": png,
    "tiff": tiff,
    "big-endian tiff": lambda image: tiff(image, byteorder=">"),
    "compressed tiff": lambda image: tiff(image, compression="zlib", predictor=True),
    "pnm": pnm,
}


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize("images", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_small_part_of_16_bits_needs_its_depth(bits, images, encode, tmp_path):
    folder(tmp_path, deepened(images, bits), encode)
    with pytest.raises(InputError, match=r"small part.*bits=.*window="):
        open_data(tmp_path)
    dataset = open_data(tmp_path, bits=bits)
    assert np.array_equal(contents(dataset), images)
    assert f"{bits}-bit" in said(dataset)
    assert dataset.paths == {"data": str(tmp_path), "labels": None, "bits": str(bits)}


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize("images", [GREY, COLOUR], ids=["grey", "colour"])
def test_true_16_bits_are_scaled_with_a_dark_image_among_them(images, encode, tmp_path):
    images = np.concatenate([images[:1] // 20, images])
    dataset = open_data(folder(tmp_path, deepened(images, 16) ^ 1, encode))
    assert np.array_equal(contents(dataset), images)
    assert "0..65,535" in said(dataset)


def test_hot_pixels_an_offset_or_one_bright_image_do_not_pass_for_16_bits(tmp_path):
    hot, mixed = deepened(GREY), deepened(GREY)
    hot[:, 0, 0], mixed[0] = 65535, deepened(GREY[0], 16)
    for images in (hot, mixed, deepened(GREY) + 32768):
        with pytest.raises(InputError, match="small part"):
            open_data(folder(tmp_path, images))


def test_a_depth_that_the_file_states_is_used(tmp_path):
    values = deepened(GREY[0])
    packed = np.packbits(np.unpackbits(values.astype(">u2").view(np.uint8), axis=2)[..., 4:])
    tag = struct.pack("<HHIH", 258, 3, 1, 16)
    twelve = tiff(values).replace(tag, tag[:-2] + b"\x0c\0")
    twelve = twelve.replace(values.tobytes(), packed.tobytes().ljust(values.nbytes, b"\0"))
    plain = f"P2 8 6 4095\n{' '.join(map(str, values.ravel()))}"
    write(tmp_path, {"a.tif": twelve, "b.pgm": pnm(values, 4095), "c.pgm": plain})
    assert np.array_equal(contents(open_data(tmp_path)), [GREY[0]] * 3)
    assert np.array_equal(contents(open_data(tmp_path, bits=12)), [GREY[0]] * 3)
    assert "0..4,095" in said(open_data(tmp_path))


@pytest.mark.parametrize(("bits", "stated"), [(8, None), (12, 12), (16, None)])
def test_a_tiff_whose_white_is_zero(bits, stated, tmp_path):
    stored = deepened(255 - GREY, bits, np.uint8 if bits == 8 else np.uint16)
    folder(tmp_path, stored, lambda image: tiff(image, photometric="miniswhite"))
    assert np.array_equal(contents(open_data(tmp_path, bits=stated)), GREY)


@pytest.mark.parametrize(
    ("stored", "window"),
    [
        (GREY.astype(np.int32), (0, 255)),
        (GREY.astype(np.uint32) << 24, (0, 255 << 24)),
        (GREY.astype(np.int16) * 4 - 1000, "-1000,20"),
        ((GREY.astype(int) - 128).astype(np.int8), (-128, 127)),
        (GREY.astype(np.float32) / 255, "0, 1"),
    ],
)
def test_files_without_a_fixed_range_need_a_window(stored, window, tmp_path):
    with pytest.raises(InputError, match=r"no fixed range.*window="):
        open_data(folder(tmp_path, stored, tiff))
    assert np.array_equal(contents(open_data(tmp_path, window=window)), GREY)


@pytest.mark.parametrize("images", [GREY, COLOUR], ids=["grey", "colour"])
def test_16_bit_transparency_is_shown_on_white(images, tmp_path):
    alpha = np.full_like(GREY, 255)
    alpha[:, 0] = 0
    folder(tmp_path, deepened(np.concatenate([images, alpha], axis=3), 16))
    assert np.array_equal(contents(open_data(tmp_path)), np.where(alpha, images, 255))


def test_every_source_takes_the_depth(tmp_path):
    deep = deepened(COLOUR)
    np.save(tmp_path / "a.npy", deep)
    np.savez(tmp_path / "a.npz", deep)
    pictures = [Image.open(io.BytesIO(png(image))) for image in deep]
    files = tmp_path / "a.npy", tmp_path / "a.npz", write_parquet(tmp_path / "a.parquet", deep)
    for source in (deep, deep.astype(float), pictures, [(image, 0) for image in deep], *files):
        with pytest.raises(InputError, match="bits="):
            open_data(source)
        assert np.array_equal(contents(open_data(source, bits=12)), COLOUR)
        with pytest.raises(InputError, match="10 bits cannot hold"):
            open_data(source, bits=10)


def test_pairs_take_the_depth(tmp_path):
    for clean in (folder(tmp_path, deepened(GREY)), deepened(GREY)):
        with pytest.raises(InputError, match="bits="):
            open_pairs(clean, clean)
        for perturbed in (deepened(255 - GREY), (255 - GREY) / 255):
            pairs = open_pairs(clean, perturbed, bits=12)
            assert np.allclose(pairs.read(1), [GREY[1], 255 - GREY[1]], atol=1e-3)
            assert "12-bit" in said(pairs)


def test_a_window_clips_and_8_bits_are_left_alone_by_a_wider_range(tmp_path):
    levels = np.uint8([0, 100, 110, 151, 255]).reshape(1, 1, 5, 1)
    for source in (levels, folder(tmp_path, levels)):
        dataset = open_data(source, window=(100, 151))
        assert contents(dataset).ravel().tolist() == [0, 0, 50, 255, 255]
        assert dataset.paths["window"] == "100,151"
        assert np.array_equal(contents(open_data(source, bits=12)), levels)
        assert np.array_equal(contents(open_data(source, window="-5,200")), levels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 12, "window": (0, 9)}, "not both"),
        *(({"bits": bits}, "whole number") for bits in (0, 33, 1.5, True)),
        *(({"window": ends}, "two numbers") for ends in ("9", "9,1", "0,inf", "a,b", 5, (1, 2, 3))),
        ({"bits": 12}, "would make black"),
    ],
)
def test_an_unusable_range_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        open_data(COLOUR / 255, **options)


def test_a_deep_image_that_the_sample_missed_stops_when_it_is_read():
    pictures = [Image.fromarray(image[..., 0]) for image in [GREY[0]] * 20 + [deepened(GREY[0])]]
    dataset = open_data(pictures)
    with pytest.raises(InputError, match=r"item 20.*bits="):
        dataset.read(20)


def test_every_file_is_read_or_an_error_or_listed(tmp_path):
    frames = [Image.fromarray(image) for image in COLOUR]
    rest = {"save_all": True, "append_images": frames[1:]}
    thumbnail = {"save_all": True, "append_images": [frames[0].resize((4, 3))]}
    readable = {
        "a.jp2": encoded(COLOUR[0], "JPEG2000"),
        "b.j2k": encoded(deepened(GREY[0], 16), "JPEG2000", no_jp2=True),
        "c.tif": encoded(COLOUR[0], "TIFF", **thumbnail),
        "d.jpg": encoded(COLOUR[0], "MPO", **rest),
    }
    errors = {
        **dict.fromkeys(["e.heif", "f.dcm", "g.nii.gz"], b"?"),
        "h.dng": tiff(COLOUR[0]),
        "i.tif": tiff(COLOUR),
        "j.gif": encoded(COLOUR[0], "GIF", **rest),
    }
    listed = dict.fromkeys([".hidden.png", "IM0001", "notes.txt"], png(COLOUR[0]))
    junk = dict.fromkeys([".DS_Store", "._a.jp2", "Thumbs.db", "__MACOSX/a.png"], b"?")
    dataset = open_data(write(tmp_path, {**readable, **errors, **listed, **junk}))
    assert list(dataset.names) == [*readable, *errors]
    assert "3 other files were left out: .hidden.png, IM0001, notes.txt." in dataset.notes
    for index, expected in enumerate([COLOUR[0], GREY[0], COLOUR[0]]):
        assert np.array_equal(dataset.read(index), expected)
    assert dataset.read(3).shape == COLOUR[0].shape
    for index in range(len(readable), len(dataset)):
        with pytest.raises(UnreadableError):
            dataset.read(index)


def test_metadata_gives_labels_if_it_has_any(tmp_path):
    write(folder(tmp_path), {"metadata.csv": "file_name,digit\n0.png,2\n1.png,0"})
    assert open_data(tmp_path).labels.tolist() == [2, 0]
    assert "'digit' of metadata.csv" in said(open_data(tmp_path))
    write(tmp_path, {"metadata.csv": "file_name,text\n0.png,a cat\n1.png,a dog"})
    assert open_data(tmp_path).labels is None
    assert "left out: metadata.csv" in said(open_data(tmp_path))


def test_class_folders_yield_only_to_metadata_that_heads_labels(tmp_path):
    write(tmp_path, dict.fromkeys(["ant/a.png", "bee/b.png"], png(GREY[0])))
    write(tmp_path, {"metadata.csv": "file_name,lens,town\nant/a.png,1,x\nbee/b.png,0,y"})
    assert open_data(tmp_path).labels.tolist() == [0, 1]
    write(tmp_path, {"metadata.csv": "file_name,label\nant/a.png,1\nbee/b.png,0"})
    assert open_data(tmp_path).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.csv", "id,digit\n0,2\n1,0"),
        ("val.txt", "0.png 2\n1.png 0"),
        ("train.jsonl", '{"file_name": "0.png", "label": 2}'),
        ("truth.json", '{"0.png": 2}'),
        ("truth.xlsx", "PK"),
    ],
)
def test_another_table_of_labels_is_not_passed_over(name, text, tmp_path):
    with pytest.raises(InputError, match=f"{name}.*labels="):
        open_data(write(folder(tmp_path), {name: text}))


@pytest.mark.parametrize(
    "names",
    [
        ("cifar10-train", "cifar10-test"),
        ("val-00000-of-00001", "validation-00000-of-00001"),
        ("cifar10-test", "cifar100-test"),
        ("cifar-10", "cifar-100"),
        ("0_train", "1_test"),
        ("blur-1-test-00000-of-00001", "blur-2-test-00000-of-00001"),
    ],
)
def test_parquet_splits_and_configs_are_never_merged(names, tmp_path):
    for name in names:
        write_parquet(tmp_path / f"{name}.parquet")
    with pytest.raises(InputError, match="several splits"):
        open_data(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("test-00000-of-00002-0a1b2c3d4e", "test-00001-of-00002-ffee001122"),
        ("0000", "0001"),
        ("cifar10-test-0", "cifar10-test-1"),
        ("part-00000-ab12.snappy", "part-00001-cd34.snappy"),
    ],
)
def test_parquet_shards_are_one_set(names, tmp_path):
    for name in names:
        write_parquet(tmp_path / f"{name}.parquet")
    dataset = open_data(write(tmp_path, {"extra.png": png(COLOUR[0])}))
    assert len(dataset) == 8
    assert "2 shards" in said(dataset)
    assert "left out: extra.png" in said(dataset)


def test_the_split_of_an_archive_or_of_cifar_is_said(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=GREY, y_train=[0] * 4, x_test=COLOUR, y_test=[1] * 4)
    assert "'x_test' and 'y_test' were used, and not 'x_train'" in said(
        open_data(tmp_path / "a.npz")
    )
    write(tmp_path, dict.fromkeys(["c/test_batch.bin", "c/data_batch_1.bin"], bytes(3073)))
    assert open_data(tmp_path / "c").notes == [
        "The images are those of test_batch.bin.",
        "1 other file was left out: data_batch_1.bin.",
    ]


@pytest.mark.parametrize(
    "folders",
    [("train", "test", "extra"), ("cat", "dog", "val2017"), ("train/cat", "samples"), ("train",)],
)
def test_splits_among_other_folders_are_not_classes(folders, tmp_path):
    with pytest.raises(InputError, match="splits and not classes"):
        open_data(write(tmp_path, {f"{name}/a.png": png(GREY[0]) for name in folders}))


def test_classes_that_sound_like_splits_and_nested_folders_are_said(tmp_path):
    folders = ["bus/red", "test_tube", "train"]
    dataset = open_data(write(tmp_path, {f"{name}/a.png": png(GREY[0]) for name in folders}))
    assert dataset.label_names == ["bus", "test_tube", "train"]
    assert "'train' was taken as a class" in said(dataset)
    assert "merged into the class above them: bus/red" in said(dataset)


def test_three_dimensions_are_read_only_if_something_settles_them():
    planes = COLOUR[0].transpose(2, 0, 1)
    with pytest.raises(InputError, match="one colour image or three grey"):
        open_data(planes)
    for dataset in (open_data(planes, [0, 1, 2]), open_data(list(planes))):
        assert np.array_equal(contents(dataset), planes[..., None])
    for channels in (2, 4):
        with pytest.raises(InputError, match="alpha channel"):
            open_data(np.zeros((6, 8, channels), np.uint8))


def matched(dataset, names):
    classes = Classes(len(names), tuple(names))
    label_of, _, _ = match_labels(dataset, classes)
    return list(map(label_of, range(len(dataset))))


@pytest.mark.parametrize(
    ("names", "labels", "expected"),
    [
        ("01243", [4, 3, 0, 2], [3, 4, 0, 2]),
        ("123", [1, 2, 3, 1], [0, 1, 2, 0]),
        ("123", [0, 1, 2, 1], [0, 1, 2, 1]),
        (["01", "02", "03"], [1, 2, 2, 1], [0, 1, 1, 0]),
        (["-1", "1"], [1, -1, -1, 1], [1, 0, 0, 1]),
    ],
)
def test_class_names_come_before_indices(names, labels, expected, tmp_path):
    table = "\n".join(f"{number}.png,{label}" for number, label in enumerate(labels))
    for dataset in (
        open_data(COLOUR, labels),
        open_data(COLOUR, list(map(str, labels))),
        open_data(list(zip(COLOUR, labels, strict=True))),
        open_data(write(folder(tmp_path), {"labels.csv": table})),
        open_data(write_parquet(tmp_path / "a.parquet", label=labels)),
    ):
        assert matched(dataset, names) == expected


def test_places_in_the_output_are_never_taken_as_names():
    places = [4, 3, 0, 2]
    own = Dataset(
        "own", list("abcd"), COLOUR.__getitem__, 3, np.array(places), has_model_indices=True
    )
    one_hot = np.eye(5)[places]
    items = list(zip(COLOUR, one_hot, strict=True))
    for dataset in (own, open_data(COLOUR, one_hot), open_data(items)):
        assert matched(dataset, "01243") == places
    assert [Classes(5, tuple("01243")).index(text) for text in (4, "4")] == [3, 3]


TRUE, OTHER, NEXT = [0, 1, 2, 0], [1, 1, 0, 2], [1, 2, 0, 1]


def sources_with(columns, root):
    """A table, a Parquet file and dicts, each with the way to name a column."""
    rows = list(zip(*columns.values(), strict=True))
    lines = [
        ["file", *columns],
        *([f"{number}.png", *map(str, row)] for number, row in enumerate(rows)),
    ]
    write(folder(root / "set"), {"labels.csv": "\n".join(map(",".join, lines))})
    items = [
        {"image": image, **dict(zip(columns, row, strict=True))}
        for image, row in zip(COLOUR, rows, strict=True)
    ]
    return root / "set", write_parquet(root / "a.parquet", **columns), items


@pytest.mark.parametrize(
    ("columns", "right"),
    [
        ({"x": OTHER, "y": NEXT, "diagnosis": TRUE}, "diagnosis"),
        ({"gt": TRUE, "target": NEXT}, "gt"),
        ({"digit": TRUE, "target": OTHER}, "digit"),
        ({"label": OTHER, "true_label": TRUE}, "true_label"),
        ({"label": OTHER, "category": TRUE}, "category"),
    ],
)
def test_a_doubtful_column_stops_until_it_is_named(columns, right, tmp_path):
    for source in sources_with(columns, tmp_path):
        with pytest.raises(InputError, match=r"say which.*labels"):
            open_data(source)
        assert matched(open_data(source, right), "abc") == TRUE
    assert open_data(tmp_path / "set", f"{tmp_path}/set/labels.csv:{right}").labels.tolist() == TRUE


@pytest.mark.parametrize(
    ("columns", "right"),
    [
        ({"target": TRUE}, "target"),
        ({"y": TRUE, "fold": OTHER}, "y"),
        ({"TargetClass": OTHER, "TrueLabel": TRUE}, "TrueLabel"),
        ({"width": OTHER, "patient_id": NEXT, "blur": [0.5] * 4, "target": TRUE}, "target"),
        ({"x": OTHER, "y": NEXT, "label": TRUE, "predicted_label": OTHER}, "label"),
        ({"class_name": list("abca"), "label": TRUE}, "label"),
    ],
)
def test_a_plain_column_is_used_and_said(columns, right, tmp_path):
    for source in sources_with(columns, tmp_path):
        dataset = open_data(source)
        assert matched(dataset, "abc") == TRUE
        assert repr(right) in said(dataset)


def test_a_name_with_other_spaces_or_accents_is_the_same_class(tmp_path):
    write(folder(tmp_path), {"labels.csv": "0.png,café noir\n1.png,cafe\u0301\xa0noir"})
    assert open_data(tmp_path).label_names == ["café noir"]


def test_items_on_two_scales_are_refused():
    dataset = open_data([(COLOUR[0], 0)] * 9 + [(COLOUR[0] / 255, 0)])
    with pytest.raises(InputError, match=r"item 9.*is on 0\.\.1"):
        dataset.read(9)


def exif(*entries):
    body = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + body + bytes(4)


def test_a_wrongly_typed_tag_does_not_hide_a_sound_orientation(tmp_path):
    turned, text_resolution = (274, 3, 1, b"\x06"), (282, 2, 3, b"72")
    files = {
        "a.jpg": encoded(COLOUR[0], "JPEG"),
        "b.jpg": encoded(COLOUR[0], "JPEG", exif=exif(turned, text_resolution)),
        "c.jpg": encoded(COLOUR[0], "JPEG", exif=exif((274, 2, 2, b"6"))),
    }
    dataset = open_data(write(tmp_path, files))
    assert np.array_equal(dataset.read(1), np.rot90(dataset.read(0), -1))
    with pytest.raises(UnreadableError, match="orientation"):
        dataset.read(2)


@pytest.mark.parametrize("images", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("bits", [8, 16])
def test_a_turned_tiff_is_turned_once(bits, images, tmp_path):
    stored = images if bits == 8 else deepened(images, 16)
    dataset = open_data(folder(tmp_path, stored, lambda i: tiff(i, extratags=[(274, 3, 1, 6)])))
    assert np.array_equal(dataset.read(0), np.rot90(images[0], -1))
    assert dataset.measure(0) == (8, 6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "GIF", "WEBP", "JPEG2000"])
def test_a_cut_file_is_read_whole_or_is_unreadable(kind, tmp_path):
    whole = encoded(COLOUR[0], kind)
    files = {f"{end:04}.png": whole[:end] for end in [*range(0, len(whole), 7), len(whole)]}
    dataset, outcomes = open_data(write(tmp_path, files)), set()
    for index in range(len(dataset)):
        try:
            outcomes.add(dataset.read(index).shape)
        except UnreadableError:
            outcomes.add("unreadable")
    assert outcomes == {"unreadable", COLOUR[0].shape}
