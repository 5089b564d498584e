import numpy as np
import pytest
import torch
from toys import Counting, audit, constant, flat, needs_white_pixels, noise, small_cnn, sturdy

import pixelaudit as pa
from pixelaudit.attacks import L0Attack
from pixelaudit.oracle.scorers import DenseScorer
from pixelaudit.report import progress


def test_the_asks_of_many_images_fill_the_batches():
    model = Counting(constant)
    audit(model, noise(52), attacks="sparse-rs:queries=10", batch_size=20)
    assert [len(batch) for batch in model.batches[-20:]] == [20] * 20


def test_an_attack_cannot_overspend_its_pixels():
    class Cheat(L0Attack):
        name = "cheat"

        def run(self, oracle, batch):
            oracle.scores_of_edits(None, torch.tensor([[[0, 1]]]), torch.full((1, 1, 2, 3), 255))

    outcomes = audit(needs_white_pixels(2), flat(0), [0], [Cheat(), Cheat(pixels=2)]).outcomes
    assert [outcome.status for outcome in outcomes] == ["error", "fooled"]
    assert outcomes[0].reason == pa.StopReason.TOO_LARGE


def test_only_the_model_itself_can_declare_success(monkeypatch):
    honest = DenseScorer.score
    monkeypatch.setattr(DenseScorer, "score", lambda *args: -honest(*args))
    [outcome] = audit(sturdy, noise(1), attacks="random:queries=120").outcomes
    assert (outcome.status, outcome.queries, outcome.image) == ("not_found", 120, None)


def test_nan_is_an_error_and_not_robustness():
    def fails_on_white(images):
        return np.where((images == 255).any(axis=(1, 2, 3))[:, None], np.nan, constant(images))

    result = audit(fails_on_white, np.concatenate([flat(0), flat(255)]), [0, 0], allow_chance=True)
    assert [outcome.status for outcome in result.outcomes] == ["error", "error"]
    assert result.summary().accuracy_by_pixels[1].total == 0


def test_a_model_that_writes_into_its_input_spoils_nothing():
    def scribbles(images):
        scores = np.stack([np.full(len(images), 200.0), images.max(axis=(1, 2, 3))], 1)
        images[:] = 7
        return scores

    images = flat(0)
    [outcome] = audit(scribbles, images, [0]).outcomes
    assert (len(outcome.changes), outcome.changes[0].before, images.max()) == (1, (0, 0, 0), 0)


def test_outcomes_come_by_attack_and_in_input_order():
    attacks = ["random:pixels=1,queries=60", "pixel:pixels=1"]
    outcomes = audit(small_cnn(), noise(7), attacks=attacks).outcomes
    assert [(o.attack, o.index) for o in outcomes] == [(a, i) for a in attacks for i in range(7)]


def test_random_targets_are_wrong_classes_and_shared_by_attacks():
    attacks = ["random:target=random,queries=1", "de:target=random,queries=1"]
    targets = [o.target for o in audit(constant, noise(20), attacks=attacks).outcomes]
    assert targets[:20] == targets[20:]
    assert set(targets) == {1, 2}


def test_progress_gives_the_time_remaining(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    audit(constant, noise(1), attacks="de:generations=3", progress=True)
    output = capsys.readouterr()
    assert "0/1 done, 0 fooled, about 0:00:00 remaining" in output.err
    assert output.out == ""


def test_gradient_attacks_are_refused_for_a_callable():
    with pytest.raises(pa.InputError, match="needs gradients"):
        audit(constant, noise(1), attacks="pixel-grad")


def test_an_attack_that_is_given_twice_runs_once():
    attacks = ["standard", pa.attacks.Cascade(eps=np.float32(8 / 255)), "pixel-grad"]
    assert len(audit(small_cnn(), noise(1), attacks=attacks).outcomes) == 9


class Purified(torch.nn.Module):
    """Takes a gradient step of its own on each image, as some defences do."""

    def __init__(self):
        super().__init__()
        self.net = needs_white_pixels(1)

    def forward(self, x):
        with torch.enable_grad():
            free = x.detach().clone().requires_grad_()
            [gradient] = torch.autograd.grad(free.square().sum(), free)
        return self.net(x - 1e-3 * gradient)


@pytest.mark.parametrize("attack", ["pixel", "square:eps=8/255"])
@pytest.mark.parametrize("kind", ["module", "callable", "defended"])
def test_a_model_may_use_autograd_itself(attack, kind):
    net = Purified()

    def scores(images):
        return net(torch.tensor(images).permute(0, 3, 1, 2) / 255).detach().numpy()

    model = {
        "module": net,
        "callable": scores,
        "defended": pa.defended(scores, "bit-depth:bits=7"),
    }[kind]
    assert audit(model, flat(0), [0], attack).outcomes[0].status == "fooled"


def custom(base, body, **fields):
    return type("Custom", (base,), {"run": body, "__module__": __name__, **fields})


def edit(oracle, position, colour=255):
    oracle.scores_of_edits(None, torch.tensor([[position]]), torch.full((1, 1, 3), colour))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda self, oracle, batch: batch.clean, "must neither return nor yield"),
        (lambda self, oracle, batch: (yield), "must neither return nor yield"),
        (lambda self, oracle, batch: edit(oracle, 36), "within the image"),
        (lambda self, oracle, batch: edit(oracle, 0, 0.9), "as integers"),
        (lambda self, oracle, batch: [edit(oracle, -1) for _ in range(9999)], "no image at all"),
        (lambda self, oracle, batch: oracle.value_and_grad(batch.clean, sum), "need access"),
    ],
)
def test_a_slip_in_an_attack_is_named_and_is_not_robustness(body, message):
    with pytest.raises(pa.InputError, match=message):
        audit(needs_white_pixels(1), flat(0), [0], custom(L0Attack, body, name="slip")())


def test_an_attack_needs_a_name_of_its_own():
    for attacks in (
        custom(pa.attacks.LpAttack, edit)(),
        ["pixel", custom(L0Attack, edit, name="pixel")()],
    ):
        with pytest.raises(pa.InputError, match="name"):
            audit(needs_white_pixels(1), flat(0), [0], attacks)


def test_a_last_candidate_does_not_replace_a_smaller_example():
    def run(self, oracle, batch):
        for level in (90, 60, 30):
            oracle.scores(batch.clean + level)
        oracle.submit(batch.clean + 200)

    attack = custom(pa.attacks.MinimalLpAttack, run, name="levels")()
    assert audit(needs_white_pixels(1), flat(0), [0], attack).outcomes[0].image.max() == 30


def test_a_later_failure_of_the_model_keeps_a_confirmed_example():
    def scores(images):
        if (images[:, 5, 5].max(axis=1) > 0).any() and images.mean() < 9:
            raise ValueError("not this pixel")
        return np.stack([np.full(len(images), 99.0), images.max(axis=(1, 2, 3))], axis=1)

    def run(self, oracle, batch):
        for position in (0, 35):
            edit(oracle, position)

    attack = custom(L0Attack, run, name="two")(stop="never")
    [outcome] = audit(scores, flat(0), [0], attack, allow_chance=True).outcomes
    assert (outcome.status, outcome.changes[0][:2]) == ("fooled", (0, 0))


def test_an_infinite_logit_wins():
    def scores(images):
        return np.where(images[:, 2, 3, :1] == 255, [2, np.inf, -1], constant(images))

    [outcome] = audit(pa.load_model(scores, output="logits"), flat(0), [0], "corners").outcomes
    assert (outcome.prediction, outcome.examples[0].confidence) == (1, 1)
