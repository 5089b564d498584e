"""Tables of labels, Parquet, datasets and downloads."""

import hashlib
import io
import json
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pyarrow
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet
from torchvision import datasets, transforms
from toys import audit, constant, flat, noise

import pixelaudit as pa
from pixelaudit.core.png import encode_png
from pixelaudit.data import download, open_data
from pixelaudit.data.label_table import read_label_table

IMAGES, FILES = noise(3, 5, 7), ["1.png", "café.png", "deep/c d.png"]
NAMES = ["ant", "bee", "sea cow"]


def labels_in(*data, **options):
    model = pa.load_model(constant, **options)
    return [o.label for o in audit(model, *data, attacks="random:queries=1").outcomes]


def contents(dataset):
    return [dataset.read(index) for index in range(len(dataset))]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "deep").mkdir()
    for name, image in zip(FILES, IMAGES, strict=True):
        Image.fromarray(image).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n1.png,2\ncafé.png,0\ndeep/c d.png,1\n",
        "deep\\c d.png\t1\n1.PNG\t2\ncafe\u0301.png\t0",
        "My photos, March\n\nLABEL ; File\n;\n2,0 ; 1.png\n0; café.png\n1;c d.png\n;\n",
        "1.png,2.000e+00\ncafé.png,\uff10\nc\xa0d.png,1.0",
        "sep=;\nid;Class;seen\n1;Sea_cow;2\ncafé;ant;0\nc d;bee;0\n",
        ',path,label\n0,"/data/set/1.png",2\n1,./café.png,0\n,path,label\n2,set/deep/c d.png,1\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_as_people_save_it_gives_the_same_labels(text, encoding, folder):
    (folder / "Labels.csv").write_text(text, encoding=encoding, newline="\r\n")
    assert labels_in(folder, classes=NAMES) == [2, 0, 1]


@given(
    st.lists(st.integers(0, 12), min_size=2, max_size=12),
    st.sampled_from(",;\t"),
    st.booleans(),
    st.booleans(),
)
def test_numbered_files_are_not_mixed_up_with_their_labels(
    tmp_path_factory, labels, mark, flip, header
):
    path = tmp_path_factory.getbasetemp() / "numbered.csv"
    rows = [("file", "label")] * header + [(f"{n}.png", str(k)) for n, k in enumerate(labels)]
    path.write_text("\n".join(mark.join(row[::-1] if flip else row) for row in rows))
    files = [f"{n}.png" for n in range(len(labels))]
    assert read_label_table(path, files).labels == dict(enumerate(labels))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gone.png,1\n1.png,0\ncafé.png,2", "line 1: there is no image 'gone.png'"),
        ("1.png,0\ncafé.png,\n", "line 2: café.png has no label"),
        ("1.png,0\ncafé.png,#N/A", "line 2: café.png has no label"),
        ("1.png,0\ncafé.png,about 2\nc d.png,1", "line 2: 'about 2' is not an index"),
        ("1.png;1.000", "in thousands"),
        ("file,label\n1.png,1,2", "line 2: 1.png has a second number"),
        ("1.png,0.5", "not a whole number"),
        ('1.png,"1,200"', "from 1200 to 1200"),
        ("1.png,0\n1.png,2\n", "both 0 and 2"),
        ("file,a,b\n1.png,0,2\n", "columns a, b: say which.*labels="),
        ("1.png\ncafé.png\n", "needs a column"),
        ("", "needs a column"),
        ("1.png,1\ncafé.png,3\n", "count from 1"),
        ("1.png,ant\ncafé.png,bees\n", "did you mean 'bee'"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(text, message, folder):
    (folder / "mine.tsv").write_text(text, encoding="utf-8")
    with pytest.raises(pa.InputError, match=message):
        labels_in(folder, folder / "mine.tsv", classes=NAMES)


def test_images_that_a_table_leaves_out_are_counted(folder):
    (folder / "labels.csv").write_bytes("café.png;0\n".encode("cp1252"))
    result = audit(constant, folder, attacks="random:queries=1")
    assert [outcome.name for outcome in result.outcomes] == ["café.png"]
    assert "2 of the folder's images are not in labels.csv" in str(result)


def test_npy(tmp_path):
    np.save(tmp_path / "x.npy", IMAGES / 255)
    np.save(tmp_path / "y.npy", [2, 0, 1])
    assert np.array_equal(contents(open_data(tmp_path / "x.npy")), IMAGES)
    assert labels_in(tmp_path / "x.npy", tmp_path / "y.npy") == [2, 0, 1]


def write_parquet(path, images, **columns):
    cells = [{"bytes": encode_png(image), "path": None} for image in images]
    features = {"label": {"names": NAMES, "_type": "ClassLabel"}}
    table = pyarrow.table({"img": cells, **columns})
    table = table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    parquet.write_table(table, path, row_group_size=40)


def test_parquet_shards_in_any_order_of_reading(tmp_path):
    images, labels = noise(150, 3, 4), np.arange(150) % 3
    for shard, part in enumerate((slice(100), slice(100, None))):
        write_parquet(tmp_path / f"test-{shard}.parquet", images[part], label=labels[part])
    dataset, order = open_data(tmp_path), [*range(150), 149, 3, 120, 39, 40, 0]
    assert np.array_equal([dataset.read(index) for index in order], images[order])
    write_parquet(tmp_path / "train-0.parquet", IMAGES, label=[0, 0, 1])
    assert labels_in(tmp_path / "train-0.parquet", classes=NAMES[::-1]) == [2, 2, 1]
    with pytest.raises(pa.InputError, match="several splits"):
        open_data(tmp_path)


def test_parquet_labels_are_never_guessed(tmp_path):
    write_parquet(tmp_path / "a.parquet", IMAGES, fine_label=[2, 0, 1], coarse_label=[0, 0, 1])
    with pytest.raises(pa.InputError, match="labels="):
        open_data(tmp_path / "a.parquet")
    assert labels_in(tmp_path / "a.parquet", "fine_label") == [2, 0, 1]
    write_parquet(tmp_path / "a.parquet", IMAGES, label=[-1] * 3)
    assert open_data(tmp_path / "a.parquet").labels is None


TENSORS, LABELS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255, torch.tensor([2, 0, 1])


@pytest.mark.parametrize(
    "data",
    [
        (TENSORS.clone().requires_grad_(), LABELS),
        (list(TENSORS), list(LABELS)),
        (list(map(Image.fromarray, IMAGES)), [2, 0, 1]),
        (torch.utils.data.TensorDataset(TENSORS, LABELS),),
        (torch.utils.data.TensorDataset(TENSORS * 255, torch.eye(3)[LABELS]),),
        (
            [
                {"image": Image.fromarray(i), "label": NAMES[k]}
                for i, k in zip(IMAGES, LABELS, strict=True)
            ],
        ),
    ],
)
def test_tensors_pictures_and_datasets(data):
    assert np.array_equal(contents(open_data(data[0])), IMAGES)
    assert labels_in(*data, classes=NAMES) == [2, 0, 1]


def test_an_image_folder_dataset_is_matched_by_name_and_must_not_be_normalised(tmp_path):
    for name, image in zip(NAMES, IMAGES, strict=True):
        (tmp_path / name).mkdir()
        Image.fromarray(image).save(tmp_path / name / "a.png")
    dataset = datasets.ImageFolder(tmp_path, transforms.ToTensor())
    assert labels_in(torch.utils.data.Subset(dataset, [2, 0]), classes=NAMES[::-1]) == [0, 2]
    with pytest.raises(pa.InputError, match=r"its \.dataset"):
        open_data(torch.utils.data.DataLoader(dataset))
    dataset.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    with pytest.raises(pa.InputError, match="before normalisation"):
        open_data(dataset)


def test_a_large_dataset_is_read_only_where_it_is_audited():
    class Many:
        reads = 0

        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            self.reads += 1
            return IMAGES[0], 0

    many = Many()
    assert len(audit(constant, many, attacks="random:queries=1", limit=20).outcomes) == 20
    assert many.reads < 60


def test_an_image_of_another_size_is_never_resized_to_an_arbitrary_one():
    pictures = [Image.new("RGB", (7, 5))] * 9 + [Image.new("RGB", (9, 9))]
    *_, last = audit(constant, pictures, attacks="random:queries=1").outcomes
    assert (last.status, "size=" in last.reason) == ("error", True)


def test_cifar10_is_fetched_checked_and_kept(tmp_path, monkeypatch):
    images = noise(2, 32, 32)
    records = np.column_stack([np.uint8([3, 9]), images.transpose(0, 3, 1, 2).reshape(2, -1)])
    with tarfile.open(tmp_path / "c.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("cifar-10-batches-bin/test_batch.bin")
        member.size = records.size
        archive.addfile(member, io.BytesIO(records.tobytes()))
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PIXELAUDIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIXELAUDIT_CIFAR10_URL", f"http://127.0.0.1:{server.server_port}/c.tar.gz")
    try:
        with pytest.raises(pa.InputError, match="SHA256"):
            open_data("cifar10")
        assert not list((tmp_path / "cache").iterdir())
        digest = hashlib.sha256((tmp_path / "c.tar.gz").read_bytes()).hexdigest()
        monkeypatch.setattr(download, "SHA256", digest)
        assert np.array_equal(contents(open_data("cifar10")), images)
    finally:
        server.shutdown()
        server.server_close()
    assert open_data("cifar10:test").labels.tolist() == [3, 9]


@pytest.mark.parametrize(
    ("spoil", "options", "cause"),
    [
        (lambda y: np.minimum(y + 1, 9), {}, "one above its answers"),
        (lambda y: 9 - y, {}, "another order of classes"),
        (lambda y: y, {"mean": -9}, "always answers class 9"),
    ],
)
def test_accuracy_near_chance_stops_the_run_with_the_likely_cause(spoil, options, cause, tmp_path):
    class Grey(torch.nn.Module):
        def forward(self, x):
            return -(x.mean((1, 2, 3))[:, None] * 255 - 20 * torch.arange(10)).abs()

    labels = np.arange(60) % 10
    images = np.concatenate([flat(20 * label, 2, 2) for label in labels])
    model, attack = pa.load_model(Grey(), **options), "random:queries=1"
    with pytest.raises(pa.InputError, match=f"near chance.*{cause}.*mean, std"):
        audit(model, images, spoil(labels), attack, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    notes = audit(model, images, spoil(labels), attack, allow_chance=True).summary().notes
    assert any("no better than chance" in note for note in notes)
    assert audit(Grey(), images, labels, attack).summary().clean_accuracy.count == 60


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (",filename,label\n0,2.png,1\n1,0.png,2\n2,1.png,0", {2: 1, 0: 2, 1: 0}),
        (",id,label\n0,2,1\n1,0,2\n2,1,0", {2: 1, 0: 2, 1: 0}),
        ("2,1\n0,2\n1,0", "two columns"),
        ("id,label\n7,1\n0,2\n1,2", "line 2: there is no image '7'"),
        ("file,label,fold\n0.png,,1\n1.png,,2", "0.png has no label"),
        ("0.png,1\ndog/1.png,0", "no image 'dog/1.png'"),
    ],
)
def test_other_columns_and_folders_are_not_mistaken_for_the_right_ones(text, expected, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    read = partial(read_label_table, tmp_path / "t.csv", [f"cat/{n}.png" for n in range(3)])
    if isinstance(expected, dict):
        assert read().labels == expected
    else:
        with pytest.raises(pa.InputError, match=expected):
            read()


def test_names_in_another_order_are_never_read_as_indices(tmp_path):
    write_parquet(tmp_path / "a.parquet", IMAGES, label=[0, 1, 2])
    assert labels_in(tmp_path / "a.parquet", classes=["ant", "bee", "manatee"]) == [0, 1, 2]
    with pytest.raises(pa.InputError, match="no class 'sea cow'"):
        labels_in(tmp_path / "a.parquet", classes=["bee", "ant", "manatee"])
    write_parquet(tmp_path / "a.parquet", IMAGES, class_id=np.eye(3)[[2, 0, 1]].tolist())
    assert labels_in(tmp_path / "a.parquet") == [2, 0, 1]


def test_a_dataset_of_numbered_folders_is_labelled_as_its_path_is(tmp_path):
    for name in "02":
        (tmp_path / name).mkdir()
        Image.fromarray(IMAGES[0]).save(tmp_path / name / "a.png")
    inner = torch.utils.data.Subset(datasets.ImageFolder(tmp_path), [0, 1])
    assert labels_in(torch.utils.data.ConcatDataset([inner])) == labels_in(tmp_path) == [0, 2]
    with pytest.raises(pa.InputError, match="in a CSV"):
        open_data(tmp_path, "labels.npy")
