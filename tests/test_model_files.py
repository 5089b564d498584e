"""TorchScript, Keras 2, TFLite and unusual ONNX files, each against its own library."""

import json
import pickle
import warnings

import h5py
import numpy as np
import onnx
import pytest
import torch
from architectures import Apply
from onnx import TensorProto, helper, numpy_helper
from toys import audit, facts, noise, small_cnn

import pixelaudit as pa
from pixelaudit.core import errors

IMAGES, ATTACKS = noise(4), ["random:queries=99", "pgd:eps=16/255"]
FLOATS = np.float32(IMAGES / 255)
EXAMPLE = torch.zeros(1, 3, 12, 12)


def quietly():
    """For the libraries' own warnings, as the tests make their files."""
    return warnings.catch_warnings(action="ignore")


def statuses(model):
    return [(o.label, o.status) for o in audit(model, IMAGES, attacks=ATTACKS).outcomes]


@pytest.mark.parametrize("form", ["scripted", "traced", "frozen"])
def test_torchscript_needs_trust_and_then_matches_its_module(form, tmp_path):
    for seed in (1, 0):
        with quietly():
            net = small_cnn(seed=seed)
            net = (
                torch.jit.trace(net, EXAMPLE) if form == "traced" else torch.jit.script(net.train())
            )
            (torch.jit.freeze(net.eval()) if form == "frozen" else net).save(
                tmp_path / f"{seed}.pt"
            )
    with pytest.raises(pa.InputError, match="trust=True"):
        pa.load_model(tmp_path / "0.pt")
    with pytest.raises(pa.InputError, match="whole TorchScript model"):
        pa.load_model(small_cnn(), weights=tmp_path / "0.pt")
    model, other = (pa.load_model(tmp_path / f"{seed}.pt", trust=True) for seed in (0, 1))
    assert statuses(model) == statuses(small_cnn())
    assert model.backend.weights_digest() != other.backend.weights_digest()


@pytest.mark.parametrize("layer", [1, 3], ids=["batch norm", "dropout"])
def test_a_trace_in_training_mode_is_refused(layer, tmp_path):
    net = small_cnn()
    net[layer].train()
    with quietly():
        torch.jit.trace(net, EXAMPLE, check_trace=False).save(tmp_path / "net.pt")
    with pytest.raises(pa.InputError, match="training mode"):
        pa.load_model(tmp_path / "net.pt", trust=True)


@pytest.mark.parametrize("place", [7, 9], ids=["fails", "gives one row"])
def test_a_module_that_is_fixed_to_a_batch_of_one(place):
    net = small_cnn().insert(place, Apply("", lambda x: x.reshape(1, -1)))
    assert statuses(net) == statuses(small_cnn())


def test_a_callable_that_reads_only_the_first_image():
    def first(images):
        return images[0].mean((0, 1))

    result = audit(first, IMAGES, attacks="corners")
    whole = audit(lambda images: images.mean((1, 2)), IMAGES, attacks="corners")
    assert facts(result.outcomes) == facts(whole.outcomes)


@pytest.fixture(scope="module")
def tf():
    with quietly():
        import tensorflow
        import tf_keras  # noqa: F401
    return tensorflow


def keras2_cnn(first=lambda x: x, activation="relu"):
    """Keras 3 cannot load a depthwise convolution of Keras 2."""
    import tf_keras as keras

    keras.utils.set_random_seed(0)
    x = keras.layers.DepthwiseConv2D(3)(first(image := keras.Input((12, 12, 3))))
    x = keras.layers.Flatten()(keras.layers.Conv2D(4, 3, activation=activation)(x))
    return keras.Model(image, keras.layers.Dense(4, activation="softmax")(x))


def saved(net, path):
    with quietly():
        net.save(str(path))
    return path


@pytest.mark.parametrize(("suffix", "scale"), [("h5", 1), ("h5", 255), ("keras", 1)])
def test_keras_2_has_its_own_answers_and_gradients(tf, suffix, scale, tmp_path):
    net = keras2_cnn(lambda x: x / 127.5 - 1 if scale == 255 else x)
    model = pa.load_model(saved(net, tmp_path / f"net.{suffix}"), device="cpu")
    with tf.GradientTape() as tape:
        tape.watch(inputs := tf.constant(FLOATS * scale))
        first = (expected := net(inputs))[:, 0]
    np.testing.assert_allclose(model.raw(IMAGES), expected, atol=1e-5)
    pixels = model.backend.to_tensor(IMAGES).requires_grad_()
    model.backend.forward(pixels)[:, 0].sum().backward()
    gradient = pixels.grad.permute(0, 2, 3, 1) * 255 / scale
    np.testing.assert_allclose(gradient, tape.gradient(first, inputs), atol=1e-5)
    assert {o.status for o in audit(model, IMAGES, attacks="pgd:eps=64/255").outcomes} == {"fooled"}


def test_a_hard_sigmoid_keeps_the_slope_of_keras_2(tf, tmp_path):
    import tf_keras as keras

    layers = keras.layers.Flatten(), keras.layers.Dense(4, activation="hard_sigmoid")
    net = keras.Sequential([keras.Input((12, 12, 3)), *layers])
    model = pa.load_model(saved(net, tmp_path / "net.h5"))
    np.testing.assert_allclose(model.raw(IMAGES), net(FLOATS), atol=1e-5)


def test_code_in_a_keras_2_file_needs_trust(tf, tmp_path):
    import tf_keras as keras

    net = keras2_cnn(keras.layers.Lambda(lambda x: x * 2))
    for name in ("net.h5", "folder"):
        with pytest.raises(pa.InputError, match="trust=True"):
            pa.load_model(saved(net, tmp_path / name))
        model = pa.load_model(tmp_path / name, trust=True)
        np.testing.assert_allclose(model.raw(IMAGES), net(FLOATS), atol=1e-5)


@pytest.mark.parametrize(
    ("plain", "spoilt"), [("math.truediv", "io.write_file"), ("keras.initializers", "pathlib")]
)
def test_a_keras_2_file_may_name_only_layers_and_arithmetic(tf, plain, spoilt, tmp_path):
    with h5py.File(saved(keras2_cnn(lambda x: x / 2), tmp_path / "net.h5"), "r+") as file:
        config = json.dumps(json.loads(file.attrs["model_config"]))
        file.attrs["model_config"] = config.replace(f'{plain}"', f'{spoilt}"')
    with pytest.raises(pa.InputError, match=f"holds code.*{spoilt}"):
        pa.load_model(tmp_path / "net.h5")


def test_keras_2_names_its_extra(tf, tmp_path, monkeypatch):
    path = saved(keras2_cnn(), tmp_path / "net.h5")
    monkeypatch.setattr(errors, "find_spec", lambda name: None if name == "tf_keras" else name)
    with pytest.raises(pa.InputError, match=r"from Keras 2.*pip install '\.\[keras2\]'"):
        pa.load_model(path)


def tflite_file(tf, path, kind, low, high):
    weights = np.random.default_rng(0).normal(size=(432, 4)).astype("f") / 9
    scores = tf.function(lambda x: tf.reshape(x, (-1, 432)) @ weights, autograph=False)
    function = scores.get_concrete_function(tf.TensorSpec((1, 12, 12, 3)))
    with quietly():
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function], scores)
        if kind != "float32":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: (
                [x[None] * (high - low) + low] for x in FLOATS
            )
            converter.inference_input_type = converter.inference_output_type = tf.as_dtype(kind)
        path.write_bytes(converter.convert())
    return path


@pytest.mark.parametrize(
    ("kind", "low", "inputs"),
    [("float32", 0, FLOATS), ("uint8", -1, IMAGES), ("int8", 0, np.int8(IMAGES - np.int16(128)))],
)
def test_tflite_has_litert_s_answers(tf, kind, low, inputs, tmp_path):
    from ai_edge_litert.interpreter import Interpreter

    own = Interpreter(str(path := tflite_file(tf, tmp_path / "net.tflite", kind, low, 1)))
    own.allocate_tensors()
    [output], rows = own.get_output_details(), []
    for image in inputs:
        own.set_tensor(own.get_input_details()[0]["index"], image[None])
        own.invoke()
        rows.append(own.get_tensor(output["index"])[0].astype(float))
    step, zero = output["quantization"]
    model = pickle.loads(pickle.dumps(pa.load_model(path)))
    np.testing.assert_allclose(model.raw(IMAGES), (np.array(rows) - zero) * (step or 1), atol=1e-5)
    assert "fooled" in [
        o.status for o in audit(model, IMAGES, attacks="square:eps=32/255").outcomes
    ]


def test_a_quantised_input_that_is_normalised_needs_its_mean(tf, tmp_path):
    path = tflite_file(tf, tmp_path / "net.tflite", "int8", -2, 2)
    with pytest.raises(pa.InputError, match="mean= and std="):
        pa.load_model(path)
    exact = tflite_file(tf, tmp_path / "exact.tflite", "float32", -2, 2)
    found, expected = (pa.load_model(p, mean=0.5, std=0.25).raw(IMAGES) for p in (path, exact))
    np.testing.assert_allclose(found, expected, atol=0.15)


KERNEL = np.random.default_rng(0).normal(size=(3, 3, 12, 12)).astype(np.float32) / 20
SCORES = np.einsum("nhwc,kchw->nk", FLOATS, KERNEL)


def onnx_model(*last, output=None, shape=("n", 3, 12, 12), first=None):
    nodes = [
        first or helper.make_node("Identity", ["x"], ["planes"]),
        helper.make_node("Conv", ["planes", "kernel"], ["map"]),
        helper.make_node("Flatten", ["map"], ["z"]),
    ]
    constants = {"kernel": KERNEL, "step": np.float32(1 / 255), "row": np.int64([1, 3])}
    graph = helper.make_graph(
        [*nodes, *last],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [output or helper.make_empty_tensor_value_info("y" if last else "z")],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def test_onnx_weights_behind_a_hub_cache_s_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    onnx.save(onnx_model(), snapshot / "net.onnx", save_as_external_data=True, location="w.bin")
    for name, blob in (("net.onnx", "a1"), ("w.bin", "b2")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    model = pa.load_model(snapshot / "net.onnx")
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).raw(IMAGES), SCORES, atol=1e-5)
    assert audit(model, IMAGES, attacks="fgsm").summary().attacks[0].mean_gradients > 0
    digest = model.backend.weights_digest()
    (blobs / "b2").write_bytes((-KERNEL).tobytes())
    assert pa.load_model(snapshot / "net.onnx").backend.weights_digest() != digest
    (snapshot / "w.bin").unlink()
    with pytest.raises(pa.InputError, match=r"weights in w\.bin"):
        pa.load_model(snapshot / "net.onnx")


@pytest.mark.parametrize(
    "keys", [{"classlabels_int64s": [7, 3, 5]}, {"classlabels_strings": ["owl", "ant", "bee"]}]
)
def test_a_zipmap_gives_scores_and_class_names(keys, tmp_path):
    zipmap = helper.make_node("ZipMap", ["z"], ["y"], domain="ai.onnx.ml", **keys)
    onnx.save(onnx_model(zipmap), tmp_path / "net.onnx")
    model = pa.load_model(tmp_path / "net.onnx")
    np.testing.assert_allclose(model.raw(IMAGES), SCORES, atol=1e-5)
    result = audit(model, IMAGES, attacks="fgsm")
    assert result.info.class_names == list(map(str, *keys.values()))
    assert result.summary().attacks[0].mean_gradients > 0


@pytest.mark.parametrize(
    ("last", "options"),
    [
        ([helper.make_node("Softmax", ["z"], ["p"]),
          helper.make_node("QuantizeLinear", ["p", "step"], ["y"])], {}),
        ([helper.make_node("Reshape", ["z", "row"], ["y"])], {}),
        ([], {"shape": None}),
        ([], {"shape": None,
              "first": helper.make_node("Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2])}),
    ],
    ids=["uint8 output", "a batch of one that is not declared", "no rank", "no rank, nhwc"],
)  # fmt: skip
def test_onnx_files_that_say_little(last, options, tmp_path):
    onnx.save(onnx_model(*last, **options), tmp_path / "net.onnx")
    outcomes = audit(tmp_path / "net.onnx", IMAGES, attacks="pgd:eps=32/255").outcomes
    assert [(o.label, o.status) for o in outcomes] == [(k, "fooled") for k in SCORES.argmax(1)]
