"""idx, HEIF and DICOM files, resized floats, and forms that are refused."""

import gzip
import pickle
import struct

import numpy as np
import pillow_heif
import pydicom
import pytest
import torch
from PIL import Image
from toys import noise

import pixelaudit as pa
from pixelaudit.core import errors

DIGITS = noise(4, 5, 3, 1)


def idx(array):
    return struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_idx_files_bring_their_labels(suffix, pack, tmp_path):
    for split, step in (("t10k", 1), ("train", -1)):
        (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(
            pack(idx(DIGITS[::step, ..., 0]))
        )
        labels = tmp_path / f"{split}-labels-idx1-ubyte{suffix}"
        labels.write_bytes(pack(idx(np.uint8([7, 2, 1, 0])[::step])))
    file = tmp_path / f"t10k-images-idx3-ubyte{suffix}"
    for dataset in (pa.open_data(tmp_path), pa.open_data(file)):
        assert np.array_equal([dataset.read(index) for index in range(4)], DIGITS)
        assert dataset.labels.tolist() == [7, 2, 1, 0]
    assert pa.open_data(file, labels).labels.tolist() == [0, 1, 2, 7]
    with pytest.raises(pa.InputError, match="holds labels"):
        pa.open_data(labels)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(pa.InputError, match="not a whole idx file"):
        pa.open_data(file)


@pytest.mark.parametrize("name", ["a.heic", "a.jpg"])
def test_heif_is_turned_upright_once(name, tmp_path):
    image = Image.fromarray(pixels := noise(1, 16, 24)[0])
    exif = Image.Exif()
    exif[274] = 6
    options = {"quality": -1, "chroma": 444, "matrix_coefficients": 0, "exif": exif.tobytes()}
    pillow_heif.from_pillow(image).save(tmp_path / name, **options)
    dataset = pa.open_data(tmp_path)
    assert np.array_equal(dataset.read(0), np.rot90(pixels, -1))
    assert dataset.measure(0) == (24, 16)


def dicom(path, stored, photometric="MONOCHROME2", bits=12, **tags):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(stored, photometric, bits)
    file.update(tags)
    file.save_as(path, enforce_file_format=True)
    return path


def table(descriptor, values):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", descriptor)
    item.add_new("LUTData", "US", values)
    return [item]


STORED = np.uint16([[0, 864, 1064], [1263, 2000, 4095]])
CT = {"RescaleSlope": 1, "RescaleIntercept": -1024}
SOFT_TISSUE = {"WindowCenter": [40, 700], "WindowWidth": [400, 3000]}


@pytest.mark.parametrize(
    ("stored", "tags", "options", "expected"),
    [
        (STORED, CT | SOFT_TISSUE, {}, [0, 0, 128, 255, 255, 255]),
        (STORED, CT | SOFT_TISSUE | {"photometric": "MONOCHROME1"}, {}, [255, 255, 127, 0, 0, 0]),
        (np.int16(STORED) - 1024, SOFT_TISSUE | {"bits": 16}, {}, [0, 0, 128, 255, 255, 255]),
        (STORED, CT | SOFT_TISSUE, {"window": (-1024, 1016)}, [0, 108, 133, 158, 250, 255]),
        (STORED, {}, {}, [0, 54, 66, 79, 125, 255]),
        (STORED, {"VOILUTSequence": table([2, 1063, 8], [10, 200])}, {}, [10, 10, *[200] * 4]),
        (np.uint8([[0, 55]]), {"photometric": "MONOCHROME1", "bits": 8}, {}, [255, 200]),
        (np.uint8([[[1, 2, 3], [4, 5, 6]]]), {"photometric": "RGB", "bits": 8}, {}, range(1, 7)),
    ],
)
def test_dicom_is_read_by_its_own_tags(stored, tags, options, expected, tmp_path):
    dicom(tmp_path / "1.2.840.7", stored, **tags)
    assert pa.open_data(tmp_path, **options).read(0).ravel().tolist() == list(expected)


def test_dicom_that_is_not_one_image_with_a_range(tmp_path):
    with pytest.raises(pa.InputError, match=r"no fixed range.*window="):
        pa.open_data(dicom(tmp_path / "a.dcm", STORED, **CT))
    with pytest.raises(pa.InputError, match="a stack of 2 frames"):
        pa.open_data(dicom(tmp_path / "a.dcm", np.stack([STORED] * 2)))


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    pillow_heif.from_pillow(Image.new("RGB", (8, 8))).save(tmp_path / "a.heif")
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    for path, extra in ((dicom(tmp_path / "a", STORED), "dicom"), (tmp_path / "a.heif", "heif")):
        with pytest.raises(pa.InputError, match=rf"pip install '\.\[{extra}\]'"):
            pa.open_data(path)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_floats_on_0_to_255_after_a_resize(mode):
    planes = torch.from_numpy(noise(10)).permute(0, 3, 1, 2).float()
    planes[9] /= 20
    resized = torch.nn.functional.interpolate(planes, 17, mode=mode)
    expected = resized.round().clamp(0, 255).permute(0, 2, 3, 1)
    for dataset in (pa.open_data(resized), pa.open_data(torch.utils.data.TensorDataset(resized))):
        assert np.array_equal([dataset.read(index) for index in range(10)], expected)
    for other in (resized - 110, resized - 40, resized / 2.55 / 1.3):
        with pytest.raises(pa.InputError, match="runs from"):
            pa.open_data(other)


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("mnist.csv", b"7," + b"0," * 783 + b"0\n", "rows of pixels.*numpy.savez"),
        ("labels.csv", b"a.png,1\n", "give the images' folder"),
        ("test_batch", pickle.dumps({}, 2), "pickled.*give cifar10"),
        ("cifar-10-python.tar.gz", gzip.compress(b"x"), "unpack it"),
        ("x.npz", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_other_forms_say_what_to_give(name, content, advice, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(pa.InputError, match=advice):
        pa.open_data(tmp_path if name == "test_batch" else tmp_path / name)
