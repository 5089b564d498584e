"""Each source of models against its own library."""

import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch
import torchvision
import transformers
from architectures import Apply
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from skimage import data
from toys import access_to, audit, facts, noise, probes, score, small_cnn

import pixelaudit as pa
from pixelaudit.core import errors

IMAGES = noise(7, 4, 5)
WEIGHTS = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
PHOTOS = [data.chelsea()[::2, ::2], data.coffee()[::2, :250:2]]


def onnx_file(folder, shape, dtype=TensorProto.FLOAT):
    """A linear model, whose first output is its class, as converters from scikit-learn write."""
    count = shape[0] if isinstance(shape[0], int) and len(shape) != 3 else -1
    constants = {"w": WEIGHTS, "rows": np.int64([count, 60])}
    nodes = [
        helper.make_node("Cast", ["x"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Reshape", ["floats", "rows"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["y"]),
        helper.make_node("ArgMax", ["y"], ["label"], axis=1),
    ]
    value = helper.make_tensor_value_info
    graph = helper.make_graph(
        nodes,
        "linear",
        [value("x", dtype, shape)],
        [value("label", TensorProto.INT64, None), value("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "Net.ONNX")
    return folder / "Net.ONNX"


PLANES, CAFFE = IMAGES.transpose(0, 3, 1, 2), np.float32([103.939, 116.779, 123.68])


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "inputs"),
    [
        (["n", 3, 4, 5], TensorProto.FLOAT, {}, PLANES / 255),
        ([1, 3, 4, 5], TensorProto.FLOAT, {"mean": 0.5, "std": (1, 2, 4)},
         (PLANES / 255 - 0.5) / np.reshape([1, 2, 4], (3, 1, 1))),
        ([4, 4, 5, 3], TensorProto.UINT8, {}, IMAGES),
        ([None, 4, 5, 3], TensorProto.FLOAT, {"preset": "caffe"}, IMAGES[..., ::-1] - CAFFE),
        (["n", 3, "h", "w"], TensorProto.DOUBLE, {"preset": "tf"}, PLANES / 127.5 - 1),
        (["n", "c", "h", "w"], TensorProto.UINT8, {"layout": "nchw", "bgr": True}, PLANES[:, ::-1]),
        ([3, 4, 5], TensorProto.FLOAT, {}, PLANES / 255),
        (["n", 60], TensorProto.FLOAT, {"layout": "nhwc"}, IMAGES / 255),
    ],
)  # fmt: skip
def test_onnx_in_every_layout_type_and_batch(shape, dtype, options, inputs, tmp_path):
    model = pa.load_model(onnx_file(tmp_path, shape, dtype), **options)
    expected = inputs.reshape(7, 60) @ WEIGHTS
    np.testing.assert_allclose(model.raw(IMAGES), expected, rtol=1e-4, atol=1e-3)
    assert model.framing.size == ((4, 5) if 5 in shape else None)
    outcomes = audit(model, IMAGES, attacks="corners").outcomes
    assert [outcome.label for outcome in outcomes] == expected.argmax(1).tolist()
    assert "fooled" in [outcome.status for outcome in outcomes]


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "message"),
    [
        (["n", "c", "h", "w"], TensorProto.FLOAT, {}, "layout=.nchw"),
        (["n", 3, 4, 5], TensorProto.FLOAT, {"layout": "nhwc"}, "is not nhwc"),
        (["n", 3, 4, 5], TensorProto.FLOAT, {"size": 9}, "does not fit size="),
        (["n", 2, 6, 5], TensorProto.FLOAT, {}, "1 or 3 channels"),
        (["n", 60], TensorProto.FLOAT, {}, "a flat row"),
        (["n", 4, 5, 3], TensorProto.UINT8, {"mean": 0.5}, "raw uint8"),
        (["n", 4, 5, 3], TensorProto.FLOAT, {"preset": "tf", "std": 2}, "one or the other"),
        (["n", 3, 9000, 9000], TensorProto.FLOAT, {}, "past the limit"),
    ],
)
def test_onnx_that_is_unclear_is_refused(shape, dtype, options, message, tmp_path):
    with pytest.raises(pa.InputError, match=message):
        pa.load_model(onnx_file(tmp_path, shape, dtype), **options)


@pytest.mark.parametrize("name", ["a.onnx", "a.keras", "a.h5", "a.pt2", "a.pth", "a.tflite"])
def test_a_file_that_is_no_model_gets_one_line(name, tmp_path):
    (tmp_path / name).write_text("junk")
    with pytest.raises(pa.InputError, match=name) as caught:
        pa.load_model(tmp_path / name, trust=True)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("source", "extra"),
    [
        ("a.onnx", "onnx"),
        ("a.h5", "keras"),
        ("hf:a", "hf"),
        ("http://a", "served"),
        ("grpc://a", "grpc"),
        ("a.tflite", "tflite"),
    ],
)
def test_a_missing_extra_names_its_install_command(source, extra, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(pa.InputError, match=rf"pip install '\.\[{extra}\]'"):
        pa.load_model(source)


@pytest.fixture(scope="module")
def keras():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "torch")
        import keras
    keras.utils.set_random_seed(0)
    return keras


def keras_cnn(keras, *first):
    layers = keras.layers
    x = image = keras.Input((24, 20, 3))
    for layer in (*first, layers.Conv2D(8, 3, padding="same")):
        x = layer(x)
    x = layers.ReLU()(layers.BatchNormalization(moving_mean_initializer="random_normal")(x))
    x = layers.Concatenate()([layers.Add()([layers.DepthwiseConv2D(3, padding="same")(x), x]), x])
    x = layers.Conv2D(8, 3, 2, "same", activation="relu")(layers.ZeroPadding2D(((0, 1), (1, 1)))(x))
    x = layers.Conv2D(6, 1, (1, 2))(x)
    x = layers.GlobalAveragePooling2D()(layers.MaxPooling2D()(layers.Dropout(0.5)(x)))
    return keras.Model(image, layers.Dense(4, activation="softmax")(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("preset", "suffix"), [("caffe", "h5"), ("tf", "keras"), ("torch", "keras")]
)
def test_keras_files_have_keras_s_answers_a_cone_and_gradients(keras, preset, suffix, tmp_path):
    net, images = keras_cnn(keras), noise(3, 24, 20)
    net.save(tmp_path / f"net.{suffix}")
    model = pa.load_model(tmp_path / f"net.{suffix}", preset=preset, device="cpu").calibrated(
        images[0]
    )
    inputs = keras.applications.imagenet_utils.preprocess_input(images.astype("f"), mode=preset)
    np.testing.assert_allclose(model.raw(images), net.predict_on_batch(inputs.copy()), atol=1e-5)
    _, access = access_to(model, images[0])
    assert access.evaluator == "cone"
    assert "dense from" not in access.reasons[0]
    np.testing.assert_allclose(*score(model, access, probes(images[0], 9)), atol=2e-3)
    result = audit(model, images, attacks="pgd:eps=100/255")
    assert (result.info.output, result.summary().attacks[0].mean_gradients > 0) == (
        "probabilities",
        True,
    )
    assert "the folded graph" in result.info.evaluator_reason


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_keras_model_that_rescales_for_itself_gets_grey_levels(keras):
    net, images = (
        keras_cnn(keras, keras.Sequential([keras.layers.Rescaling(1 / 255)])),
        noise(2, 24, 20),
    )
    np.testing.assert_allclose(
        pa.load_model(net).raw(images), net.predict_on_batch(images), atol=1e-5
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("suffix", ["h5", "keras"])
def test_code_in_a_keras_file_needs_trust(keras, suffix, tmp_path):
    keras_cnn(keras, keras.layers.Lambda(lambda x: x * 2)).save(tmp_path / f"net.{suffix}")
    with pytest.raises(pa.InputError, match="trust=True"):
        pa.load_model(tmp_path / f"net.{suffix}")
    assert pa.load_model(tmp_path / f"net.{suffix}", trust=True).framing.size == (24, 20)


@pytest.mark.parametrize("batch", ["dynamic", "declared", "built in"])
def test_an_exported_program_needs_trust_and_then_matches_its_module(batch, tmp_path):
    net, is_dynamic = small_cnn(), batch == "dynamic"
    if batch == "built in":
        net.append(Apply("", lambda z: z.view(1, 4)))
    shapes = ({0: torch.export.Dim("n")},) if is_dynamic else None
    program = torch.export.export(
        net, (torch.rand(1 + is_dynamic, 3, 12, 12),), dynamic_shapes=shapes
    )
    torch.export.save(program, tmp_path / "net.pt2")
    with pytest.raises(pa.InputError, match="trust=True"):
        pa.load_model(tmp_path / "net.pt2")
    attacks = ["random:queries=99", "fgsm"]
    result = audit(
        pa.load_model(tmp_path / "net.pt2", trust=True, device="cpu"), noise(4), attacks=attacks
    )
    assert facts(result.outcomes) == facts(audit(small_cnn(), noise(4), attacks=attacks).outcomes)
    assert result.info.evaluator == ("dense" if batch == "built in" else "cone")


@pytest.mark.parametrize("layer", [1, 3], ids=["batch norm", "dropout"])
def test_a_program_exported_in_training_mode_is_refused(layer, tmp_path):
    net = small_cnn()
    net[layer].train()
    torch.export.save(torch.export.export(net, (torch.rand(2, 3, 12, 12),)), tmp_path / "net.pt2")
    with pytest.raises(pa.InputError, match="training mode"):
        pa.load_model(tmp_path / "net.pt2", trust=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("first", "scale"),
    [
        (lambda keras, x: x / 255, 255),
        (lambda keras, x: keras.applications.mobilenet_v2.preprocess_input(x), 255),
        (lambda keras, x: keras.applications.resnet50.preprocess_input(x), 255),
        (lambda keras, x: keras.layers.Lambda(lambda v: v / 127.5 - 1)(x), 255),
        (lambda keras, x: keras.layers.Normalization(mean=[120] * 3, variance=[3600] * 3)(x), 255),
        (lambda keras, x: keras.layers.Normalization(mean=[0.5] * 3, variance=[0.06] * 3)(x), 1),
        (lambda keras, x: 2 * x - 1, 1),
        (lambda keras, x: keras.applications.resnet50.preprocess_input(255 * x), 1),
    ],
)
def test_keras_s_own_scaling_is_found_however_it_is_spelt(keras, first, scale):
    image, images = keras.Input((24, 20, 3)), noise(2, 24, 20)
    net = keras.Model(image, keras_cnn(keras)(first(keras, image)))
    expected = net.predict_on_batch(images.astype("f") * (scale / 255))
    np.testing.assert_allclose(pa.load_model(net).raw(images), expected, atol=1e-4)


@pytest.mark.parametrize("is_tuned", [True, False])
def test_googlenet_with_the_user_s_weights_must_say_how_it_was_built(is_tuned, tmp_path):
    net = torchvision.models.googlenet(transform_input=is_tuned, init_weights=False, num_classes=2)
    torch.save(net.state_dict(), tmp_path / "w.pt")
    options = {"weights": tmp_path / "w.pt", "classes": ["a", "b"], "device": "cpu"}
    with pytest.raises(pa.InputError, match=r"googlenet\.DEFAULT or .*googlenet\.SCRATCH"):
        pa.load_model("torchvision:googlenet", **options)
    model = pa.load_model(
        f"torchvision:googlenet.{'DEFAULT' if is_tuned else 'SCRATCH'}", **options
    )
    assert model.backend.module.transform_input == is_tuned


@pytest.mark.parametrize(
    "settings",
    [{"do_resize": False}, {"size": {"shortest_edge": 48}}],
    ids=["no resize", "no crop"],
)
def test_a_processor_that_leaves_the_size_to_the_images(settings, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    net = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.BitImageProcessor(do_center_crop=False, **settings)
    for part in (net, processor):
        part.save_pretrained(tmp_path)
    model, photos = (
        pa.load_model(f"hf:{tmp_path}", device="cpu"),
        list(map(Image.fromarray, PHOTOS)),
    )
    with torch.no_grad():
        expected = net(**processor(photos[:1], return_tensors="pt")).logits
    np.testing.assert_allclose(model.classify(PHOTOS[:1]), expected, atol=1e-4)
    with pytest.raises(pa.InputError, match=r"different sizes.*size="):
        audit(model, photos)


def test_torchvision_has_its_own_preprocessing_and_names(tmp_path, monkeypatch):
    published = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    net = torchvision.models.squeezenet1_1().eval()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(net.state_dict(), tmp_path / "hub/checkpoints" / published.url.rpartition("/")[2])
    model = pa.load_model("torchvision:squeezenet1_1", device="cpu")
    with torch.no_grad():
        expected = net(torch.stack([published.transforms()(Image.fromarray(p)) for p in PHOTOS]))
    np.testing.assert_allclose(model.classify(PHOTOS), expected, atol=1e-5)
    assert [model.classes.index(text) for text in ("n02123045", "crane bird")] == [281, 134]
    for source, message in (("resnet_18", "resnet18"), ("resnet18.v9", "IMAGENET1K_V1")):
        with pytest.raises(pa.InputError, match=message):
            pa.load_model(f"torchvision:{source}")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 64}, "crop_pct": 0.875}),
        ("ViT", {"size": {"height": 48, "width": 64}}),
        ("MobileViT", {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}}),
        ("EfficientNet", {"size": {"height": 64, "width": 64}, "include_top": True}),
    ],
)
def test_transformers_models_get_what_their_processors_give(kind, settings, tmp_path):
    """MobileViT's processor flips the channels, and EfficientNet's normalises twice."""
    names = {0: "ant", 1: "bee", 2: "cat"}
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label=names
    )
    net = transformers.ResNetForImageClassification(config).eval()
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    for part in (net, processor):
        part.save_pretrained(tmp_path)
    model = pa.load_model(f"hf:{tmp_path}", device="cpu")
    with torch.no_grad():
        expected = net(**processor(list(map(Image.fromarray, PHOTOS)), return_tensors="pt")).logits
    np.testing.assert_allclose(model.classify(PHOTOS), expected, atol=1e-4)
    assert model.settings["bgr"] == (kind == "MobileViT")
    result = audit(model, PHOTOS[0], attacks="random:queries=9,target=bee")
    assert (result.info.evaluator, result.info.class_names) == ("cone", ["ant", "bee", "cat"])


def test_a_transformers_backbone_without_a_classifier_is_refused(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    for part in (transformers.ResNetModel(config), transformers.ViTImageProcessor()):
        part.save_pretrained(tmp_path)
    with pytest.raises(pa.InputError, match="not a trained classifier"):
        pa.load_model(f"hf:{tmp_path}")


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_input_past_the_limits_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("images.npy", bytes(2**20))
        archive.infolist()[0].file_size = 2**36
    for name in ("a.keras", "a.pt2"):
        (tmp_path / name).write_bytes((tmp_path / "a.npz").read_bytes())
    with zipfile.ZipFile(tmp_path / "b.npz", "w") as archive, archive.open("x.npy", "w") as member:
        header = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 999, 999, 3)}
        np.lib.format.write_array_header_1_0(member, header)
    (tmp_path / "a.ppm").write_bytes(b"P6 13000 13000 255 ")
    (tmp_path / "b.ppm").write_bytes(b"P6 99000 99000 255 ")
    code = """
import resource, sys, pixelaudit as pa, pixelaudit.models.exported
from pixelaudit.data import open_data
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
for name in sys.argv[1:]:
    try:
        pa.load_model(name, trust=True) if name.endswith(("keras", "pt2")) else open_data(name)
    except pa.InputError as error:
        print(error)
"""
    names = ["a.npz", "a.keras", "a.pt2", "a.ppm", "b.ppm", "b.npz"]
    done = subprocess.run(
        [sys.executable, "-c", code, *names],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    said = done.stdout.splitlines()
    assert ["limit" in line for line in said] == [True] * 5 + [False], done.stderr
    assert "not a readable" in said[-1]
