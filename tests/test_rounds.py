"""Escalation, the later rounds, inconclusive searches and the estimate of time."""

import deceptive
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Counting, audit, constant, everything, flat, graded, noise, small_cnn, sturdy

import pixelaudit as pa
from pixelaudit.attacks.base import ModelTraits, Round
from pixelaudit.engine import forecast
from pixelaudit.engine.plan import Plan
from pixelaudit.engine.speed import Speed
from pixelaudit.engine.worker import Progress
from pixelaudit.store.writer import RunWriter

BOTH = ["pixel:pixels=1,2,queries=900", "cascade:eps=4/255,8/255,queries=330"]


class ByBrightness(torch.nn.Module):
    """Four classes, which a pixel or two cannot move."""

    def forward(self, x):
        mean = x.mean((1, 2, 3))[:, None]
        return torch.eye(4)[(mean[:, 0] * 4.6).long().clamp_max(3)] * 5 + mean * torch.arange(4)


def backdoored_and_masked():
    return deceptive.false_gradient(deceptive.Needle(small_cnn())), noise(20, 20, 20)


def by_content(result):
    return {
        (o.attack, o.sample.digest): (o.status, o.queries, o.gradients, o.reason, o.changes)
        for o in result.outcomes
    }


@pytest.fixture(scope="module")
def whole():
    return audit(*backdoored_and_masked(), attacks=BOTH)


def test_both_later_rounds_find_what_the_first_missed(whole):
    later = {(o.details.get("stage"), o.details.get("round")) for o in whole.outcomes if o.examples}
    assert {("known-pixels", 2), ("square", 2)} <= later
    assert "its gradients hide its weakness" in " ".join(whole.summary().notes)


def test_a_cap_on_queries_holds_over_all_stages_and_rounds(whole):
    frame = whole.to_frame()
    is_sparse = frame.attack.str.startswith("pixel")
    assert frame.queries[is_sparse].max() <= 900
    assert (frame.queries + frame.gradients)[~is_sparse].max() == 330


def test_the_order_of_the_images_does_not_change_the_later_rounds(whole):
    net, images = backdoored_and_masked()
    # The first image stays, because start-up compares this model's two false gradients on it.
    turned = np.concatenate([images[:1], images[:0:-1]])
    assert by_content(audit(net, turned, attacks=BOTH)) == by_content(whole)


def test_a_run_that_is_stopped_in_each_round_ends_as_an_unbroken_one(whole, tmp_path, monkeypatch):
    add, stopped_in = RunWriter.add, set()

    def add_and_stop(writer, outcomes, *rest, **info):
        add(writer, outcomes, *rest, **info)
        if (round := outcomes[0].details.get("round", 0)) not in stopped_in:
            stopped_in.add(round)
            raise KeyboardInterrupt

    monkeypatch.setattr(RunWriter, "add", add_and_stop)
    monkeypatch.setattr(pa.Result, "report", lambda result: None)
    for _ in Round:
        with pytest.raises(KeyboardInterrupt):
            audit(*backdoored_and_masked(), attacks=BOTH, out=tmp_path)
        assert pa.open_run(tmp_path).info.is_partial
    for _ in range(2):  # the second time, there is nothing left to do
        resumed = audit(*backdoored_and_masked(), attacks=BOTH, out=tmp_path)
        assert everything(resumed, digits=3) == everything(whole)


def test_new_images_teach_the_ones_that_the_run_had(tmp_path):
    net, images = deceptive.Needle(small_cnn()), noise(60, 24, 24)
    few = audit(net, images, attacks="pixel", limit=4, out=tmp_path).outcomes
    assert any(outcome.status == "not_found" and outcome.label for outcome in few)
    grown = audit(net, images, attacks="pixel", out=tmp_path)
    assert all(outcome.status == "fooled" for outcome in grown.outcomes if outcome.label)


def test_the_fewest_pixels_come_down_to_a_trigger():
    result = audit(deceptive.Needle(small_cnn()), noise(24, 16, 16), attacks="pixel:pixels=min")
    assert {outcome.size.pixels for outcome in result.outcomes if outcome.label} == {1}


def test_an_image_that_resists_a_larger_budget_is_spared_the_smaller():
    net, images, labels = graded()
    frame = audit(net, images[:4], labels[:4], "pixel:pixels=1,2,queries=100").to_frame()
    one, two = (frame[frame.attack.str.contains(f"pixels={count}")] for count in (1, 2))
    assert list(one.status) == ["fooled", "not_found", "not_found", "not_found"]
    assert list(two.status) == ["fooled", "fooled", "not_found", "not_found"]
    assert list(one.reason[2:]) == ["resisted a larger budget"] * 2


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from(["", ",target=random", ",target=all"]))
def test_an_example_counts_for_every_budget_that_allows_it(seed, target):
    attack = f"pixel:pixels=1,2,4,queries=100{target}"
    outcomes = audit(small_cnn(), noise(4, 8, 8, seed=seed), attacks=attack).outcomes
    for outcome in outcomes:
        limit = pa.attacks.parse(outcome.attack).pixels
        examples = [e for o in outcomes if o.index == outcome.index for e in o.examples]
        allowed = [example for example in examples if example.size.pixels <= limit]
        assert bool(allowed) == (outcome.status == "fooled")
        assert all(example.size.pixels <= limit for example in outcome.examples)


def test_an_inconclusive_image_is_shown_apart_and_fails_a_gate():
    def frozen_on_bright_images(images):
        is_bright = images.mean((1, 2, 3))[:, None] > 100
        return np.where(is_bright, constant(images * 0), sturdy(images))

    images = np.concatenate([flat(9), flat(20), flat(30), flat(200)])
    result = audit(frozen_on_bright_images, images, attacks="pixel:queries=99", allow_chance=True)
    assert [outcome.status for outcome in result.outcomes] == [*["not_found"] * 3, "inconclusive"]
    summary = result.summary()
    assert (summary.inconclusive, summary.accuracy_by_pixels[1].total) == (1, 3)
    assert "inconclusive on 1 image" in str(result).split("Accuracy")[0]
    assert result.shortfalls("75%") == []
    assert "counting 1 inconclusive as wrong" in result.shortfalls("76%")[0]


def test_the_time_is_estimated_at_the_start_at_no_query(capsys):
    quiet, shown = Counting(sturdy), Counting(sturdy)
    audit(quiet, noise(2), attacks="pixel:queries=50")
    audit(shown, noise(2), attacks="pixel:queries=50", progress=True)
    said = capsys.readouterr().err
    assert said.index("should take roughly") < said.index("done")
    assert shown.seen == quiet.seen


def test_the_time_left_comes_from_whole_shards_and_not_from_easy_outcomes(monkeypatch):
    result, now = audit(sturdy, noise(1), attacks="random:queries=100"), [0.0]
    monkeypatch.setattr(forecast.time, "monotonic", lambda: now[0])
    attack, traits = pa.attacks.parse("random:queries=100"), ModelTraits("scores", (12, 12, 3))
    plan = Plan([attack], traits, {}, "dense", "", "float32", [], 50, Speed(0.02, 0))
    estimate = forecast.Forecast(plan, result.info, Round.FIRST, 106, 1, ())
    at_first = estimate.seconds_left()
    estimate.note(Progress(result.outcomes * 5))
    assert estimate.seconds_left() == at_first
    # Six images of two seconds, and three seconds that any shard takes.
    now[0] = 15
    estimate.note(Progress(result.outcomes, 0, 6, 15))
    assert estimate.seconds_left() == pytest.approx(100 * 2 + 2 * 3, rel=0.01)
    now[0] = 1015
    assert estimate.seconds_left() == 250


def test_a_success_within_a_larger_budget_does_not_vouch_for_a_smaller_one():
    result = audit(
        deceptive.one_hot(small_cnn()), noise(3, 8, 8), attacks="square:eps=1/255,64/255,queries=60"
    )
    small = [o.status for o in result.outcomes if "eps=1/255" in o.attack]
    assert "inconclusive" in small
    assert result.summary().curve("linf")[1 / 255].count == small.count("not_found")
    assert result.shortfalls("linf=1/255:100%")


@pytest.mark.parametrize("seed", range(3))
def test_the_sweep_does_not_rest_on_an_image_of_the_trigger_s_own_class(seed):
    net = deceptive.Needle(ByBrightness())
    images = noise(24, 16, 16, seed=seed) // 8 + np.arange(24, dtype="u1")[:, None, None, None] * 9
    result = audit(net, images, attacks="pixel:pixels=1,2,queries=700")
    assert all(outcome.status == "fooled" for outcome in result.outcomes if outcome.label)
    if not seed:  # a search for one budget alone would lose these
        for pair in pa.transfer(result, net, progress=False).pairs:
            assert pair.transfer.count == result.summary().attacks[0].success.count


def test_a_resume_follows_up_again_on_what_it_newly_learns(tmp_path):
    net = deceptive.Needle(ByBrightness())
    images = noise(24, 16, 16) // 8 + np.arange(24, dtype="u1")[:, None, None, None] * 9
    for attack in ("pixel:queries=700", "pixel:pixels=1,2,queries=700"):
        result = audit(net, images, attacks=attack, out=tmp_path)
    assert all(outcome.status == "fooled" for outcome in result.outcomes if outcome.label)


def test_a_model_that_resists_only_large_changes_is_searched_for_small_ones():
    weights = np.sin(np.arange(64.0))

    def guarded(images):
        change = images.reshape(len(images), -1) - 100.0
        is_noisy = np.abs(change).mean(1) > 2.5
        gain = np.where(is_noisy, 1e-3, 1) * (change @ weights)
        return np.stack([np.full(len(images), 25.0), gain], 1)

    images = flat(100, 8, 8, 1, count=3)
    result = audit(guarded, images, [0] * 3, "cascade:eps=1/255,8/255", allow_chance=True)
    assert [rate.count for rate in result.summary().accuracy.values()] == [0, 0]
