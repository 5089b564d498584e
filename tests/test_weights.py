"""Checkpoints as training scripts leave them."""

import argparse
import datetime
import warnings
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file, save_model
from torch import nn
from toys import noise, small_cnn

import pixelaudit as pa
from pixelaudit.models.weights import load_weights

STATE, OTHER = small_cnn(seed=1).state_dict(), small_cnn(seed=2).state_dict()
COMPANIONS = {
    "args": argparse.Namespace(lr=0.1, data=Path("data"), steps=range(3)),
    "best": np.float64(0.9),
    "history": np.arange(3.0),
    "when": datetime.datetime(2024, 1, 1),
    "version": torch.__version__,
    "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
    "loss": torch.tensor(0.5),
}


def under(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


def loaded(checkpoint, folder, module=None, part="", **options):
    torch.save(checkpoint, folder / "w.ckpt", **options)
    load_weights(module := module or small_cnn(), f"{folder / 'w.ckpt'}{part}")
    return list(module.state_dict().values())


def equal(values, state=STATE):
    return all(torch.equal(a, b) for a, b in zip(values, state.values(), strict=True))


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(["model.", "module.", "_orig_mod.", "0.", "net."]), max_size=3),
    st.lists(st.sampled_from(["state_dict", "weights", "ema"]), max_size=2),
    st.booleans(),
)
def test_weights_are_found_under_any_keys_and_prefix(tmp_path_factory, prefixes, keys, is_zip):
    checkpoint = under("".join(prefixes))
    for key in keys:
        checkpoint = {key: checkpoint}
    folder = tmp_path_factory.mktemp("weights")
    assert equal(loaded(checkpoint | COMPANIONS, folder, _use_new_zipfile_serialization=is_zip))


def test_a_lightning_checkpoint_with_more_than_the_network(tmp_path):
    state = under("model.") | {"criterion.weight": torch.ones(4)}
    before = torch.serialization.get_safe_globals()
    assert equal(loaded({"state_dict": state}, tmp_path))
    assert set(torch.serialization.get_safe_globals()) == set(before)


def test_bare_weights_fit_a_wrapped_network(tmp_path):
    assert equal(loaded(STATE, tmp_path, nn.Sequential(nn.Identity(), small_cnn())))


@pytest.mark.parametrize(
    "checkpoint", [{"model": OTHER, "ema": STATE}, under("model.", OTHER) | under("ema.")]
)
def test_two_parts_that_fit_need_a_choice(checkpoint, tmp_path):
    with pytest.raises(pa.InputError, match=r"more than one part.*model, ema.*:model"):
        loaded(checkpoint, tmp_path)
    assert equal(loaded(checkpoint, tmp_path, part=":ema"))
    with pytest.raises(pa.InputError, match=r"no part 'best'.*model, ema"):
        loaded(checkpoint, tmp_path, part=":best")
    assert equal(loaded({"last": STATE, "best": STATE}, tmp_path))


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (STATE | {"9.weight": torch.ones(2, 4)}, "the model has no 9.weight"),
        (STATE | {"0.weight": torch.ones(8, 1, 3, 3)}, r"0.weight is \(8, 1, 3, 3\) where"),
        ({"encoder.weight": torch.ones(2)}, "it lacks 0.weight and"),
        (small_cnn(), r"pickled torch.nn.*Sequential.*state_dict\(\)"),
    ],
)
def test_a_misfit_names_its_cause(state, cause, tmp_path):
    with pytest.raises(pa.InputError, match=cause):
        loaded({"model": state}, tmp_path)


def test_tied_safetensors(tmp_path):
    def tied():
        net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        net[1].weight = net[0].weight
        return net

    save_model(saved := tied(), tmp_path / "w.safetensors")
    load_weights(net := tied(), tmp_path / "w.safetensors")
    assert equal(net.state_dict().values(), saved.state_dict())


def test_mnasnet_wants_its_version_even_from_safetensors(tmp_path):
    state = torchvision.models.mnasnet0_5(num_classes=2).state_dict()
    save_file(under("module.", state), tmp_path / "w.safetensors")
    model = pa.load_model("torchvision:mnasnet0_5", weights=tmp_path / "w.safetensors")
    assert equal(model.backend.module.cpu().state_dict().values(), state)
    assert model.classes is None


def test_a_quantised_module_s_own_state(tmp_path):
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated this
        saved, other = (torch.ao.quantization.quantize_dynamic(small_cnn(seed=s)) for s in (1, 2))
        torch.save({"state_dict": saved.state_dict()}, tmp_path / "w.pt")
        model = pa.load_model(other, weights=tmp_path / "w.pt")
        assert np.array_equal(model.raw(noise(2)), pa.load_model(saved).raw(noise(2)))


@pytest.mark.parametrize(("outputs", "classes"), [(2, "cat,dog"), (1, ["cat", "dog"]), (3, None)])
def test_a_tuned_timm_model_keeps_its_hub_s_preprocessing(outputs, classes, tmp_path):
    net = timm.create_model("test_resnet", num_classes=outputs).eval()
    torch.save(net.state_dict(), tmp_path / "w.pt")
    model = pa.load_model("timm:test_resnet", weights=tmp_path / "w.pt", classes=classes)
    assert equal(model.backend.module.cpu().state_dict().values(), net.state_dict())
    assert model.settings["mean"] == list(net.pretrained_cfg["mean"])
    assert (model.classes and model.classes.names) == (classes and ("cat", "dog"))


@pytest.mark.parametrize("has_auxiliary_heads", [True, False])
def test_a_tuned_googlenet(has_auxiliary_heads, tmp_path):
    net = torchvision.models.googlenet(aux_logits=has_auxiliary_heads, init_weights=False)
    net.fc = nn.Linear(1024, 2)
    torch.save(net.state_dict(), tmp_path / "w.pt")
    model = pa.load_model("torchvision:googlenet.DEFAULT", weights=tmp_path / "w.pt", classes="a,b")
    assert torch.equal(model.backend.module.fc.weight.cpu(), net.fc.weight)


def test_a_tuned_transformers_model(tmp_path):
    def build(count):
        config = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "num_labels": count}
        return transformers.ResNetForImageClassification(transformers.ResNetConfig(**config))

    for part in (build(5), transformers.ViTImageProcessor()):
        part.save_pretrained(tmp_path)
    torch.save(state := build(2).state_dict(), tmp_path / "w.pt")
    model = pa.load_model(f"hf:{tmp_path}", weights=tmp_path / "w.pt", device="cpu")
    assert equal(model.backend.module.state_dict().values(), state)
