import numpy as np
import pytest
import torch
from architectures import Apply, networks, pairs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from toys import access_to, audit, noise, probes, score, small_cnn

import pixelaudit as pa
from pixelaudit.graph import layers, winograd
from pixelaudit.graph.backward import differentiable
from pixelaudit.graph.capture import capture
from pixelaudit.graph.cone import planner, tables
from pixelaudit.graph.network import ConeNetwork, DenseNetwork
from pixelaudit.graph.program import UnsupportedError
from pixelaudit.graph.simplify import simplify

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@settings(max_examples=2 * settings.default.max_examples)
@given(networks(), st.booleans())
def test_cone_agrees_with_dense_on_any_network(network, is_wide):
    net, shape = network
    [image] = noise(1, *shape)
    with pytest.MonkeyPatch.context() as patch:
        if is_wide:  # these layers are too narrow to choose Winograd or sparse kernels
            patch.setattr(layers, "MUST_COST", np.inf)
            patch.setattr(planner, "MUST_COST", np.inf)
            patch.setattr(planner, "MEMORY_COST", 0)
        model, access = access_to(pa.load_model(net, output="logits"), image, evaluator="cone")
    white = (255,) * shape[2]
    # Bases whose cones overlap are reached from one another by moves, or by a fresh fill.
    for seed, base in enumerate([{}, {0: white}, {0: white, 1: (0,) * shape[2]}, {7: white}]):
        found, expected = score(model, access, probes(image, 12, base, seed))
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def test_a_strided_convolution_of_one_channel_into_one_column():
    parts = nn.Conv2d(1, 16, (2, 3), (1, 2)), nn.Flatten(), nn.Linear(64, 3)
    [image] = noise(1, 5, 3, 1)
    model, access = access_to(pa.load_model(nn.Sequential(*parts)), image, "de:pixels=3")
    assert "of the model at start-up" in access.reasons[0]
    np.testing.assert_allclose(*score(model, access, probes(image, 5, pixels=3)), atol=1e-4)


@given(networks())
def test_folded_graph_agrees_with_the_module(network):
    net, shape = network
    [image] = noise(1, *shape)
    model, access = access_to(pa.load_model(net, output="logits"), image, "de:pixels=3")
    assert "of the model at start-up" in access.reasons[0]
    three = probes(image, 5, pixels=3)
    np.testing.assert_allclose(*score(model, access, three), atol=1e-4, rtol=0)


@given(pairs(1, 12), pairs(1, 5), pairs(1, 3), pairs(0, 4), st.data())
def test_winograd_has_a_convolution_s_result_and_gradients(size, kernel, dilation, padding, data):
    size = [
        max(n, d * (k - 1) + 1 - 2 * p)
        for n, k, d, p in zip(size, kernel, dilation, padding, strict=True)
    ]
    axes = zip(size, kernel, dilation, padding, strict=True)
    tilings = [data.draw(st.sampled_from(winograd.tilings(*axis))) for axis in axes]
    torch.manual_seed(0)
    maps, weight, bias = (
        torch.randn(s, dtype=torch.float64) for s in [(2, 3, *size), (4, 3, *kernel), (4,)]
    )
    leaves = maps.requires_grad_(), weight.requires_grad_()
    conv = winograd.WinogradConv(weight, bias, *tilings, winograd.Workspace())
    expected = functional.conv2d(maps, weight, bias, 1, padding, dilation)
    with torch.inference_mode():
        torch.testing.assert_close(conv(maps), expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.sin().sum(), leaves) for output in (conv(maps), expected))
    )


def wide_cnn():
    """Wide enough for every kernel: impulse responses, Winograd, by taps and on packed cells."""
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 96, 5, padding=2), nn.ReLU(), nn.Conv2d(96, 192, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(192, 192, 3, 2, 1), nn.ReLU(), nn.Conv2d(192, 192, 1), nn.ReLU()),
        *(nn.AvgPool2d(3, 2, 1), nn.Conv2d(192, 10, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    ).requires_grad_(False)


def cone_with_edits(net, images, count):
    """A cone that holds `images`, that many random edits, and the images that those make."""
    cone = ConeNetwork(simplify(capture(net, images[0])), images, batch=16)
    cone.fill(range(len(images)), images)
    slots, edited = torch.arange(count) % len(images), torch.arange(count)
    rows, columns = torch.randint(images.shape[2], (2, count))
    colours, candidates = torch.rand(count, 3) * 100, images[slots]
    candidates[edited, :, rows, columns] = colours
    return cone, tables.Pixel(slots, rows, columns), colours, candidates


@pytest.mark.parametrize("count", [0, 1, 13, 50])
@torch.inference_mode()
def test_any_number_of_candidates_is_scored_in_order(count):
    net = wide_cnn()
    cone, batch, colours, candidates = cone_with_edits(net, torch.rand(3, 3, 16, 16), count)
    torch.testing.assert_close(cone.score(batch, colours), net(candidates), atol=1e-5, rtol=0)


@torch.inference_mode()
def test_more_images_move_than_a_batch_holds():
    net, images = wide_cnn(), torch.rand(21, 3, 16, 16)
    cone, batch, colours, moved = cone_with_edits(net, images, len(images))
    cone.move(batch, colours)
    beside = batch._replace(columns=(batch.columns + 1) % 16)
    moved[beside.slots, :, beside.rows, beside.columns] = colours
    torch.testing.assert_close(cone.score(beside, colours), net(moved), atol=1e-5, rtol=0)


def test_the_edits_of_a_batch_keep_to_their_own_images():
    images = noise(5)
    model, access = access_to(small_cnn(), images[0], evaluator="cone", batch_size=16)
    slots = torch.arange(5).repeat_interleave(5 + 7 * torch.arange(5))
    edits = probes(images[0], len(slots))._replace(bases=torch.tensor(images), slots=slots)
    np.testing.assert_allclose(*score(model, access, edits), atol=1e-4)


def test_a_long_chain_of_moves_does_not_drift():
    [image] = noise(1, 24, 24)
    model, access = access_to(small_cnn(), image, evaluator="cone")
    base = {}
    for step in range(150):
        base = dict(list(base.items())[-5:]) | {step * 25 % 576: (step, 255 - step, 0)}
        found, expected = score(model, access, probes(image, 4, base))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_cone_is_chosen_and_recorded_and_spares_the_module():
    net, calls = small_cnn(), []
    net.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    result = audit(net, noise(1, 32, 32), attacks="de:generations=2,stop=never")
    assert result.info.evaluator == "cone"
    assert "of the model at start-up" in result.info.evaluator_reason
    assert result.outcomes[0].queries == 1200
    assert sum(calls) < 25 + 8  # the check's first probes


def test_it_goes_dense_at_a_call_that_mixes_positions():
    torch.manual_seed(0)
    convs = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)]
    net = nn.Sequential(*convs, nn.GroupNorm(2, 32), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    [image] = noise(1, 24, 24)
    model, access = access_to(net, image)
    assert access.evaluator == "cone"
    assert "dense from group_norm on" in access.reasons[0]
    np.testing.assert_allclose(*score(model, access, probes(image, 9)), atol=1e-4)


def _write_through_view(x):
    x = x.clone()
    x.view(len(x), -1).mul_(2)
    return x


def _scale_by_doubles(x):
    return x.clone().mul_(torch.ones(3, 1, 1, dtype=torch.float64))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x.max() > 0.5 else -x, "control flow depends on the image"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "not computed from the image"),
        (lambda x: x + torch.from_numpy(x.numpy() ** 2), "different batch sizes"),
        (lambda x: x + 1e-9 * torch.randn_like(x), "random numbers"),
        (_write_through_view, "writes into one view"),
        (_scale_by_doubles, "different precision"),
        (lambda x: x[x >= 0].view(x.shape), "size of a tensor depends on the image"),
        (lambda x: x + 0 * x.nonzero().sum(), "size of a tensor depends on the image"),
    ],
)
def test_what_cannot_be_captured_runs_as_it_is(function, reason):
    net, [image] = nn.Sequential(Apply("", function), small_cnn()), noise(1)
    model, access = access_to(net, image)
    assert access.evaluator == "dense"
    assert reason in access.reasons[0]
    np.testing.assert_allclose(*score(model, access, probes(image, 9)), atol=1e-5)
    with pytest.raises(pa.InputError, match=reason):
        access_to(net, image, evaluator="cone")


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantised_model_is_unsupported():
    net = torch.ao.quantization.quantize_dynamic(small_cnn(), {nn.Linear})
    with pytest.raises(UnsupportedError, match="quantised"):
        capture(net, torch.rand(3, 12, 12))


def test_fused_attention_has_no_gradient():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    graph = simplify(capture(lambda x: layer(x.flatten(1, 2)), torch.rand(3, 4, 4)))
    with pytest.raises(UnsupportedError, match="no gradient"):
        differentiable(graph, batch=2)


def _normalise_in_place(x):
    for channel in range(3):
        x[:, channel, :, :] = (x[:, channel, :, :] - 0.1 * channel) / 0.5
    return x


@pytest.mark.parametrize(
    "function",
    [
        _normalise_in_place,
        lambda x: torch.cat([x, x[:, :, :0]], 2),
        lambda x: x + 0 * x.sum().expand(x.shape),
        lambda x: functional.linear(x.flatten(1), torch.linspace(0, 0.01, 432)),
        lambda x: x.mean((2, 3), keepdim=True).squeeze().softmax(1),
    ],
)
def test_odd_calls_run_in_every_form(function):
    def net(x):
        return function(x.tanh() * 2).reshape(len(x), -1)

    images = torch.rand(2, 3, 12, 12)
    cone, batch, colours, candidates = cone_with_edits(net, images, 5)
    torch.testing.assert_close(cone.score(batch, colours), net(candidates))
    graph = simplify(capture(net, images[0]))
    torch.testing.assert_close(DenseNetwork(graph, images)(images[:1]), net(images)[:1])
    images.requires_grad_()
    forms = differentiable(graph, batch=2), net
    torch.testing.assert_close(
        *(torch.autograd.grad(form(images).sin().sum(), images) for form in forms)
    )


def test_a_wrong_cone_fails_its_own_check(monkeypatch):
    monkeypatch.setattr(tables.Weigh, "__call__", lambda self, input, batch: input.mul_(0.5))
    _, access = access_to(small_cnn(), noise(1, 24, 24)[0])
    assert access.evaluator == "dense"
    assert "its cone differed from the model" in access.reasons[0]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: nn.Sequential(Apply("", lambda x: x[:, [2, 1, 0]]), net),
        lambda net: nn.Sequential(
            Apply("", lambda x: torch.cat([x[:, c].unsqueeze(1) for c in (2, 0, 1)], 1)), net
        ),
        lambda net: nn.Sequential(
            net[:-2], Apply("", lambda x: x.squeeze()), net[-1], nn.LogSoftmax(1)
        ),
        lambda net: torch.jit.trace(net, torch.rand(2, 3, 24, 24)),
        lambda net: net.double(),
        lambda net: nn.Sequential(Apply("", _normalise_in_place), net),
        lambda net: nn.Sequential(Apply("", lambda x: x - torch.eye(24)), net),
        lambda net: nn.Sequential(Apply("", lambda x: x.mean(1, True).expand(-1, 3, -1, -1)), net),
        lambda net: nn.Sequential(Apply("", lambda x: torch.stack([x[:, 1]] * 3, 1)), net),
        lambda net: nn.Sequential(
            Apply("", lambda x: torch.cat([x[:, 1:], torch.zeros(len(x), 1, 24, 24)], 1)), net
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_common_idioms_keep_the_cone(wrap):
    [image] = noise(1, 24, 24)
    model, access = access_to(wrap(small_cnn()), image)
    assert access.evaluator == "cone", access.reasons[0]
    assert "dense from" not in access.reasons[0]
    np.testing.assert_allclose(*score(model, access, probes(image, 9)), atol=1e-4)


@settings(max_examples=settings.default.max_examples // 4)
@given(networks(), st.integers(2, 6))
def test_a_cone_for_squares_agrees_with_dense_on_any_network(network, side):
    net, (height, width, channels) = network
    side, [image] = min(side, height, width), noise(1, height, width, channels)
    model, access = access_to(pa.load_model(net, output="logits"), image)
    with access.evaluating(), torch.inference_mode():
        base = model.backend.to_tensor(image[None])
        cone = ConeNetwork(simplify(capture(model.backend.forward, base[0])), base, side=side)
        cone.fill(slots := torch.zeros(1, dtype=torch.long), base)
        rows, columns = torch.tensor([[0, 0], [height - side, width - side], [0, width - side]]).T
        squares = noise(3, side, side, channels, seed=1)
        found = cone.score(tables.Pixel(slots.repeat(3), rows, columns), torch.tensor(squares))
    images = image[None].repeat(3, 0)
    for changed, row, column, square in zip(images, rows, columns, squares, strict=True):
        changed[row : row + side, column : column + side] = square
    np.testing.assert_allclose(found, model.raw(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize("file", ["png", "jpeg"])
def test_the_pixels_of_a_photo_are_scored_by_a_cone_as_by_the_model(file, monkeypatch):
    sides, honest = [], ConeNetwork.score
    monkeypatch.setattr(
        ConeNetwork, "score", lambda *given: sides.append(given[2].shape[1]) or honest(*given)
    )
    model, attack = pa.load_model(small_cnn(), size=40, resize=44), f"random:file={file},queries=50"
    cone, dense = (
        audit(model, noise(2, 90, 120), attacks=attack, evaluator=evaluator, allow_chance=True)
        for evaluator in ("auto", "dense")
    )
    assert min(sides) > 3
    for one, other in zip(cone.outcomes, dense.outcomes, strict=True):
        assert one.margin == pytest.approx(other.margin, abs=1e-4)
