import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from toys import constant, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.graph.winograd import Workspace
from pixelaudit.models import zoo
from pixelaudit.models.zoo.card import read_card
from pixelaudit.training import checkpoint, fast_conv
from pixelaudit.training.examples import with_pixels
from pixelaudit.training.splits import split
from pixelaudit.training.trainer import Trainer


def dark_and_light(count, side, seed=0):
    labels = np.arange(count) % 2
    return noise(count, side, side, seed=seed) // 2 + 127 * labels.astype("u1")[
        :, None, None, None
    ], labels


@pytest.mark.parametrize(("name", "paper"), [("allconv", 0.856), ("nin", 0.872)])
def test_the_shipped_networks_carry_their_recipe_and_accuracy(name, paper):
    card, model = read_card(zoo.zoo_weights(name)), pa.load_model(f"zoo:{name}")
    assert card.correct / card.tested_on > paper
    assert (card.trained_on, card.tested_on, "epochs" in card.recipe) == (50_000, 10_000, True)
    assert zoo.zoo_weights(name).stat().st_size < 3e6
    sky = np.full((32, 32, 3), (110, 160, 230), np.uint8)
    sky[15:17, 4:28] = sky[9:23, 14:17] = 235
    assert model.classes.names[model.classify([sky])[0].argmax()] == "airplane"


def test_the_large_network_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PIXELAUDIT_CACHE", str(tmp_path))
    with pytest.raises(pa.InputError, match="pixelaudit train vgg16"):
        pa.load_model("zoo:vgg16")


def test_training_is_seeded_and_goes_on_after_a_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_SAVES", 0)
    images, labels = dark_and_light(20, 32)
    job = {"epochs": 6, "test": dark_and_light(10, 32, seed=1), "progress": False}
    whole = pa.train("nin", images, labels, out=tmp_path / "a.safetensors", **job)

    step, taken = Trainer.step, []

    def stopping_once(trainer, number):
        taken.append(number)
        if taken == [0, 1, 2]:
            raise KeyboardInterrupt
        return step(trainer, number)

    monkeypatch.setattr(Trainer, "step", stopping_once)
    job["out"] = tmp_path / "b.safetensors"
    with pytest.raises(KeyboardInterrupt):
        pa.train("nin", images, labels, **job)
    with pytest.raises(pa.InputError, match=r"seed 0 \(now 1\)"):
        pa.train("nin", images, labels, seed=1, **job)
    resumed = pa.train("nin", images, labels, **job)
    assert taken == [0, 1, 2, 2, 3, 4, 5]
    assert resumed.weights.read_bytes() == whole.weights.read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.safetensors", "b.safetensors"]
    test_images, truth = job["test"]
    answers = pa.load_model("zoo:nin", weights=whole.weights).logits(test_images).argmax(1)
    assert (answers == truth).sum() == whole.accuracy.count
    with pytest.raises(pa.InputError, match="never overwritten"):
        pa.train("nin", images, labels, **job)


@pytest.mark.parametrize("name", ["allconv", "nin"])
def test_the_fast_convolutions_give_the_plain_gradients(name):
    torch.manual_seed(0)
    network, inputs = zoo.NETWORKS[name](3).eval(), torch.randn(32, 3, 12, 12)
    # Rounding shows that the batch is large enough for Winograd to be chosen.
    assert not torch.equal(network(inputs), fast_conv.forward(network, inputs, Workspace()))
    slopes = [
        torch.autograd.grad(logits.square().sum(), list(network.parameters()))
        for logits in (network(inputs), fast_conv.forward(network, inputs, Workspace()))
    ]
    for plain, fast in zip(*slopes, strict=True):
        assert (plain - fast).norm() < 1e-2 * plain.norm()


def brittle():
    """Right on dark and light images, but led by their brightest and darkest pixels too."""
    net = torch.nn.Sequential(
        *(torch.nn.Conv2d(3, 2, 1), torch.nn.Flatten(), torch.nn.Linear(2 * 64, 2))
    )
    with torch.no_grad():
        net[0].weight.fill_(1), net[0].bias.fill_(-1.5), net[2].bias.zero_()
        net[2].weight.copy_(torch.tensor([[-0.01], [0.01]]))
        net[2].weight[:, 27] *= 100
    return net.train()


def test_hardening_takes_away_a_weak_pixel_and_leaves_the_model_alone(tmp_path):
    net, out = brittle(), tmp_path / "new.safetensors"
    done = pa.harden(net, *dark_and_light(200, 8), out=out, epochs=500, progress=False)
    assert [rate.value for rate in done.success] == [1, 0]
    assert [str(rate)[:5] for rate in done.accuracy] == ["20/20", "20/20"]
    assert net.training
    assert all(
        torch.equal(a, b) for a, b in zip(net.parameters(), brittle().parameters(), strict=True)
    )
    images = noise(3, 8, 8)
    assert np.array_equal(pa.load_model(net, weights=out).logits(images), done.model.logits(images))


def test_the_command_hardens_against_pgd_beside_the_old_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w").mkdir()
    torch.save(small_cnn().state_dict(), "w/old.pt")
    images = noise(100)
    np.savez("x.npz", images=images, labels=pa.load_model(small_cnn()).logits(images).argmax(1))
    (tmp_path / "m.py").write_text("from toys import small_cnn\n")
    command = "harden m.py:small_cnn x.npz --weights w/old.pt -a pgd:eps=2/255,steps=2 --epochs 2"
    assert main(command.split()) == 0
    assert "Weights: w/old-hardened.safetensors" in capsys.readouterr().out
    old, new = small_cnn().state_dict(), load_file("w/old-hardened.safetensors")
    assert not torch.equal(old["0.weight"], new["0.weight"])
    assert old.keys() == new.keys()
    assert pa.open_run("w/old-hardened-audits/after").info.images == 10


def test_planted_pixels_are_corners_and_include_the_steepest():
    images, slopes = torch.full((5, 8, 8, 3), 100.0), torch.full((5, 8, 8, 3), 1e-6)
    slopes[:, 2, 5] = torch.tensor([1.0, -1, 1])
    changed = with_pixels(images, slopes, 1, np.random.default_rng(0))
    assert set(changed.unique().tolist()) == {0, 100, 255}
    assert (changed[:, 2, 5] == torch.tensor([255, 0, 255])).all()
    assert (changed != images).any(3).sum((1, 2)).max() <= 4


@pytest.mark.parametrize(
    ("model", "attack", "problem"),
    [(constant, "pixel", "PyTorch module"), (small_cnn(), "min-l2", "needs a budget")],
)
def test_what_cannot_be_hardened_is_refused(model, attack, problem):
    with pytest.raises(pa.InputError, match=problem):
        pa.harden(model, noise(20), np.arange(20) % 2, attack)


def test_the_cifar_folder_is_learnt_from_its_training_batches(tmp_path):
    for name, count in (("data_batch_1", 12), ("data_batch_2", 8), ("test_batch", 5)):
        records = noise(count, 1, 3073, 1, seed=count).reshape(count, -1)
        records[:, 0] %= 10
        (tmp_path / f"{name}.bin").write_bytes(records.tobytes())
    assert [len(indices) for _, indices in split(tmp_path, None, None, 0)] == [20, 5]


def test_no_image_is_both_learnt_from_and_tested_on():
    data = dark_and_light(20, 8)
    with pytest.raises(pa.InputError, match="also a training image"):
        pa.harden(brittle(), *data, test=data)
