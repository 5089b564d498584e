"""Which output decides, what kind it is, and that clean images and examples are judged alike."""

from collections import namedtuple

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torchvision
import transformers
from architectures import Apply
from hypothesis import example, given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from torch import nn
from toys import BLACK_BOX, Linear, audit, facts, flat, noise, small_cnn

import pixelaudit as pa
from pixelaudit.models.scores import logits_of

SHORT = ["pixel:queries=150", "pgd:eps=2/255"]
Pair = namedtuple("Pair", ["embedding", "scores"])


def after(net, step):
    return nn.Sequential(net, Apply("", step))


def features(z):
    return torch.cat([z.flip(1), z.abs()], 1)


@pytest.fixture(scope="module")
def plain():
    return audit(small_cnn(), noise(6), attacks=SHORT)


@pytest.mark.parametrize(
    ("outputs", "options", "chosen"),
    [
        (lambda z: (features(z), z), {"output_name": 1}, "1"),
        (lambda z: (features(z), z), {"classes": list("abcd")}, "1"),
        (lambda z: Pair(features(z), z), {}, "scores"),
        (lambda z: {"top3_probs": z.softmax(1).topk(3).values, "output": z}, {}, "output"),
        (lambda z: (z.argmax(1), z.softmax(1).amax(1), z.softmax(1), z), {}, "3"),
        (
            lambda z: {
                "aux_logits": z.flip(1),
                "main": [z, z[..., None, None] * z[:, None, :, None]],
            },
            {},
            "main.0",
        ),
    ],
)
def test_the_scores_are_found_among_several_outputs_and_named(outputs, options, chosen, plain):
    result = audit(pa.load_model(after(small_cnn(), outputs), **options), noise(6), attacks=SHORT)
    assert facts(result.outcomes) == facts(plain.outcomes)
    assert f"in its output &#39;{chosen}&#39;" in result.report().read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "outputs",
    [
        lambda z: (features(z), z),
        lambda z: (z, features(z)),
        lambda z: (z.flip(1), z),
        lambda z: (features(z), {"logits": z}),
        lambda z: {"logits": z, "coarse_logits": z[:, 2:]},
        lambda z: {"label": z.argmax(1), "confidence": z.softmax(1).amax(1)},
    ],
)
def test_outputs_that_leave_a_doubt_stop_the_run(outputs):
    with pytest.raises(pa.InputError, match="output_name="):
        audit(after(small_cnn(), outputs), noise(2))


def onnx_model(path, names):
    rng = np.random.default_rng(0)
    constants = {
        "first": rng.normal(size=(60, 16)).astype("f"),
        "second": rng.normal(size=(16, 4)).astype("f"),
        "half": np.float32(0.5),
        "two": np.int64([2]),
    }
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("MatMul", ["flat", "first"], ["fc1"]),
        helper.make_node("MatMul", ["fc1", "second"], ["output"]),
        helper.make_node("Softmax", ["output"], ["shares"]),
        helper.make_node("TopK", ["shares", "two"], ["top2_probs", "top2"]),
        helper.make_node("ArgMax", ["output"], ["label"], axis=1, keepdims=0),
        helper.make_node("ReduceMax", ["shares"], ["confidence"], axes=[1], keepdims=0),
    ]
    value = helper.make_tensor_value_info
    kinds = {"label": TensorProto.INT64, "top2": TensorProto.INT64}
    graph = helper.make_graph(
        nodes,
        "net",
        [value("x", TensorProto.FLOAT, ["n", 3, 4, 5])],
        [value(name, kinds.get(name, TensorProto.FLOAT), None) for name in names],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path)
    return path


def test_onnx_files_with_several_outputs(tmp_path):
    def outcomes(*names, **options):
        model = pa.load_model(onnx_model(tmp_path / "net.onnx", names), **options)
        return facts(audit(model, noise(8, 4, 5), attacks="corners").outcomes)

    expected = outcomes("output")
    assert outcomes("top2_probs", "top2", "output") == expected
    assert outcomes("fc1", "output", output_name="output") == expected
    for names in (("fc1", "output"), ("label", "confidence")):
        with pytest.raises(pa.InputError, match="output_name="):
            outcomes(*names)
    with pytest.raises(pa.InputError, match=r"no output 'logits'.*fc1, output"):
        outcomes("fc1", "output", output_name="logits")


def assert_every_example_works(result, decide):
    """By the user's own code, on the files, each alone."""
    for outcome in result.outcomes:
        for found in outcome.examples:
            saved = np.atleast_3d(Image.open(result.folder / found.path))
            assert decide(found.clean) == outcome.sample.prediction
            assert decide(saved) == found.prediction != outcome.sample.prediction


def unlike_images(count, *shape):
    return noise(count, *shape) // np.arange(1, count + 1, dtype="u1").reshape(-1, 1, 1, 1)


def test_a_dynamically_quantised_file_is_judged_one_image_at_a_time(tmp_path):
    quantize_dynamic(onnx_model(tmp_path / "net.onnx", ["output"]), tmp_path / "small.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "small.onnx")

    def decide(image):
        return session.run(None, {"x": image.transpose(2, 0, 1)[None] / np.float32(255)})[
            0
        ].argmax()

    result = audit(tmp_path / "small.onnx", unlike_images(30, 4, 5), attacks=["pixel", "square"])
    assert sum(outcome.status == "fooled" for outcome in result.outcomes) > 20
    assert_every_example_works(result, decide)


@pytest.mark.parametrize("is_module", [True, False])
def test_a_model_that_depends_on_its_batch_has_the_outcomes_of_its_lone_self(is_module):
    def outcomes(step):
        model = pa.load_model(nn.Sequential(Apply("", step), small_cnn()))
        attacks = SHORT if is_module else SHORT[:1]
        result = audit(model if is_module else model.raw, noise(6), attacks=attacks)
        return [(o.label, o.status) for o in result.outcomes]

    alone = outcomes(lambda x: x)
    assert outcomes(lambda x: 2 * x - x.mean(0)) == alone
    assert {status for _, status in alone} == {"fooled", "not_found"}


WRAPPERS = {
    "none": lambda x: x,
    "batch mean": lambda x: x - x.mean(0) / 2 + 0.25,
    "batch maximum": lambda x: x / x.max().clamp_min(1e-3),
    "large batches": lambda x: x.flip(3) if len(x) > 5 else x,
    "rounded": lambda x: x + ((x * 31).round() / 31 - x).detach(),
}
KINDS = {
    "logits": lambda z: z,
    "softmax": lambda z: z.softmax(1),
    "saturated softmax": lambda z: (50 * z).softmax(1),
    "log-softmax": lambda z: z.log_softmax(1),
    "percent": lambda z: 100 * z.softmax(1),
    "sigmoids": lambda z: (9 * z).sigmoid(),
    "whole numbers": lambda z: z + (z.round() - z).detach(),
    "half precision": lambda z: z.softmax(1).bfloat16(),
    "one logit": lambda z: z[:, 1] - z[:, 0],
    "one probability": lambda z: (z[:, 1:2] - z[:, :1]).sigmoid(),
}


@example(117, "batch mean", "saturated softmax", 3, True, False)
@given(
    st.integers(0, 999),
    st.sampled_from(list(WRAPPERS)),
    st.sampled_from(list(KINDS)),
    st.sampled_from([1, 3]),
    st.booleans(),
    st.booleans(),
)
def test_every_fooled_png_changes_the_decision_of_the_user_s_own_model(
    seed, wrapper, kind, channels, is_module, has_more_outputs
):
    cnn = small_cnn(channels, classes=2 + seed % 4, seed=seed)
    net = nn.Sequential(Apply("", WRAPPERS[wrapper]), cnn, Apply("", KINDS[kind]))

    @torch.no_grad()
    def scores(images):
        return net(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).float().numpy()

    def decide(image):
        row = scores(image[None].copy()).ravel()
        return row.argmax() if len(row) > 1 else row[0] > (0.5 if kind == "one probability" else 0)

    def with_more(z):
        return {"features": z * 0, "y": z} if has_more_outputs else z

    source = after(net, with_more) if is_module else lambda images: with_more(scores(images))
    model = pa.load_model(source, output="sigmoids" if kind == "sigmoids" else None)
    attacks = ["pixel:pixels=2,queries=60", "square:queries=20"]
    if is_module and kind != "saturated softmax":
        attacks += ["pgd:steps=4", "min-l2:steps=10"]
    images = noise(7, channels=channels, seed=seed)
    assert_every_example_works(audit(model, images, attacks=attacks, allow_chance=True), decide)


def test_an_example_for_a_random_model_fools_it_nearly_every_time():
    rng, weights = np.random.default_rng(0), np.zeros((2, 4, 4, 3))
    weights[1] = 1 / 48
    exact = pa.load_model(Linear(weights, [103, 0])).raw

    def model(images):
        return exact(images) + rng.normal(0, 1, (len(images), 2))

    result = audit(model, flat(100, 4, 4, count=10), attacks=["square", "pixel:pixels=3"])
    shares = [(model(o.image[None].repeat(500, 0)).argmax(1) == 1).mean() for o in result.outcomes]
    assert len(shares) == 20
    assert min(shares) > 0.7


@pytest.mark.parametrize("scale", [1, 3])
def test_a_sigmoid_for_each_class_has_the_outcomes_of_the_logits(scale):
    images, attacks = noise(12), ["apgd:eps=1/255,2/255", "pixel:queries=200"]
    logits = audit(after(small_cnn(), lambda z: scale * z + 3), images, attacks=attacks)
    labels = [outcome.label for outcome in logits.outcomes[:12]]
    net = after(small_cnn(), lambda z: (scale * z + 3).sigmoid())
    result = audit(net, images, labels, attacks)
    assert result.info.output == "sigmoids"
    assert [o.status for o in result.outcomes] == [o.status for o in logits.outcomes]
    with pytest.raises(pa.InputError, match=r"without labels.*output=.sigmoids"):
        audit(net, images)


def test_features_regression_and_multi_label_heads_are_stopped():
    cut = torchvision.models.resnet18()
    cut.fc = nn.Identity()
    for headless in (timm.create_model("test_vit", num_classes=0), nn.Sequential(cut)):
        with pytest.raises(pa.InputError, match="no head"):
            pa.load_model(headless)
    with pytest.raises(pa.InputError, match="features of a network without a head"):
        audit(lambda images: images.reshape(len(images), -1) / 9, noise(2))
    for options, cause in (
        ({"num_labels": 1}, "regression"),
        ({"num_labels": 3, "problem_type": "regression"}, "regression"),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, "multi-label"),
    ):
        config = transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8], depths=[1], **options
        )
        net = transformers.ResNetForImageClassification(config)
        with pytest.raises(pa.InputError, match=f"{cause}.*output=.logits"):
            pa.load_model(net)
        assert pa.load_model(net, output="logits").output == "logits"


@pytest.mark.parametrize("attack", [*BLACK_BOX, "square:eps=9/255"])
def test_a_tie_that_wins_the_argmax_is_a_success_and_one_that_loses_it_is_not(attack):
    def ties(images):
        is_brighter = (images.max((1, 2, 3)) > 5).astype(int)
        return np.stack([4 + is_brighter, 0 * is_brighter + 5], 1)

    [won] = audit(ties, flat(0), attacks=attack).outcomes
    assert (won.label, won.status, won.prediction) == (1, "fooled", 0)
    [lost] = audit(lambda x: ties(x)[:, ::-1], flat(0), attacks=attack, allow_chance=True).outcomes
    assert (lost.label, lost.status) == (0, "not_found")
    assert pa.pixel_map(ties, flat(0), progress=False).fools.all()


@given(st.integers(0, 10**6), st.sampled_from(["probabilities", "sigmoids"]))
def test_reading_scores_as_logits_never_changes_the_winner(seed, kind):
    rng = np.random.default_rng(seed)
    raw = np.float32(10 ** rng.uniform(-30, 0, (50, 1))).repeat(4, axis=1)
    raw = np.where(rng.random(raw.shape) < 0.5, np.nextafter(raw, 0), raw)
    assert np.array_equal(logits_of(raw, kind).argmax(1), raw.argmax(1))
