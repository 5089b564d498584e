"""Thresholds, several labels, top-k, targets, confidence and regions, against closed forms."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.optimize import linprog
from scipy.special import expit, logit
from toys import audit, flat, noise, small_cnn

import pixelaudit as pa
from pixelaudit.cli.main import main
from pixelaudit.core.outcome import Sample
from pixelaudit.core.rule import Rule
from pixelaudit.engine.subjects import answered
from pixelaudit.oracle.criterion import criterion_for
from pixelaudit.oracle.search import Search, Subject

SIDE, GREY = 6, 100
IMAGE = flat(GREY, SIDE, SIDE)
LABELS = ["scratch", "dent", "rust"]


def weights_for(outputs, seed=0):
    """In logits for each grey level."""
    return np.random.default_rng(seed).normal(size=(outputs, SIDE, SIDE, 3)) / 100


def linear(weights, at_grey, last=torch.nn.Identity):
    """A network with these logits on the grey image."""
    layer = torch.nn.Linear(weights[0].size, len(weights))
    layer.weight.data = torch.tensor(255 * weights.transpose(0, 3, 1, 2)).flatten(1).float()
    layer.bias.data = torch.tensor(np.array(at_grey) - GREY * weights.sum((1, 2, 3))).float()
    return torch.nn.Sequential(torch.nn.Flatten(), layer, last()).eval()


def outputs_of(net, image):
    with torch.no_grad():
        return net(torch.from_numpy(image[None]).permute(0, 3, 1, 2) / 255)[0].numpy()


def as_callable(net):
    return lambda images: np.stack([outputs_of(net, image) for image in images])


def most_gain(weights, attack):
    """By how many logits that attack's budget can raise one output."""
    if "pixel" in attack or "corners" in attack:
        return np.where(weights > 0, weights * (255 - GREY), -weights * GREY).sum(2).max()
    return 51 * np.linalg.norm(weights) if "l2" in attack else 2 * np.abs(weights).sum()


ATTACKS = [
    "apgd:eps=2/255",
    "cascade:eps=2/255",
    "cascade:norm=l2,eps=0.2",
    "pixel-grad",
    "corners",
]


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("last", [torch.nn.Identity, torch.nn.Sigmoid])
def test_a_threshold_is_crossed_exactly_where_it_can_be(attack, last):
    weights = weights_for(1)
    for share, status in ((0.98, "fooled"), (1.01, "not_found")):
        net = linear(weights, [logit(0.1) + share * most_gain(-weights[0], attack)], last)
        model = pa.load_model(net, threshold=0.1)
        [outcome] = audit(model, IMAGE, [1], attack).outcomes
        assert outcome.status == status
        squash = expit if last is torch.nn.Identity else np.asarray
        assert outcome.sample.confidence == pytest.approx(squash(outputs_of(net, IMAGE[0])), 1e-3)
        assert outcome.image is None or squash(outputs_of(net, outcome.image)) <= 0.1


def test_a_threshold_on_two_probabilities_is_on_the_second_and_a_tie_is_below_it():
    def scores(images):
        second = np.float32([0.09, 0.1, 0.11, 0.6])[images[:, 0, 0, 0] % 4]
        return np.stack([1 - second, second], 1)

    images = np.concatenate([flat(level, 4, 4) for level in range(4)])
    result = audit(pa.load_model(scores, threshold=0.1), images, attacks="random:queries=1")
    assert [outcome.sample.prediction for outcome in result.outcomes] == [0, 0, 1, 1]


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("is_present", [True, False])
def test_the_label_within_reach_is_turned_and_no_other(attack, is_present):
    """The first label is nearest to its threshold, and too faint to get there."""
    weights, thresholds = weights_for(3), np.array([0.5, 0.1, 0.8])
    weights[0] /= 100
    side = 1 if is_present else -1
    gains = np.array(
        [most_gain(sign * w, attack) for sign, w in zip((-1, -side, 1), weights, strict=True)]
    )
    for share, status in ((0.98, "fooled"), (1.01, "not_found")):
        net = linear(weights, logit(thresholds) + gains * [1.5, side * share, -2], torch.nn.Sigmoid)
        model = pa.load_model(net, output="multi-label", threshold=thresholds)
        [outcome] = audit(model, IMAGE, [[1, is_present, 0]], attack).outcomes
        assert outcome.status == status
        if outcome.examples:
            assert outcome.prediction == 1
            assert (outputs_of(net, outcome.image) > thresholds).tolist() == [1, not is_present, 0]


def inspection_model(reach, wrap=lambda net: net):
    """Each label is so many times the most that 2/255 can do above its threshold of 0.1."""
    weights = weights_for(3)
    net = linear(weights, logit(0.1) + np.array(reach) * 2 * np.abs(weights).sum((1, 2, 3)))
    return pa.load_model(wrap(net), output="multi-label", threshold=0.1, classes=LABELS)


@pytest.mark.parametrize("wrap", [lambda net: net, as_callable])
def test_only_a_miss_of_a_chosen_label_counts(wrap):
    model, labels = inspection_model([1.2, 0.9, -0.1], wrap), [[1, 1, 0]]
    options = {"attacks": "cascade:eps=2/255,queries=1500"}
    held, missed = (audit(model, IMAGE, labels, only=name, **options) for name in LABELS[:2])
    assert (held.outcomes[0].status, missed.outcomes[0].prediction) == ("not_found", 1)
    assert held.shortfalls("class=scratch:100%", "clean:100%") == []
    assert "recall of dent within L-inf 2/255 is 0/1" in missed.shortfalls("class=dent:1%")[0]
    with pytest.raises(pa.InputError, match=r"no image in .* is labelled rust"):
        audit(model, IMAGE, labels, only="rust", **options)


def test_a_label_s_recall_is_never_taken_from_a_search_that_turned_another():
    model, labels = inspection_model([1.2, 0.9, -0.1]), [[1, 1, 0]]
    [missed] = audit(model, IMAGE, labels, "apgd:eps=2/255").shortfalls("class=scratch:50%")
    assert "counting 1 undecided as wrong" in missed
    every = audit(model, IMAGE, labels, "apgd:eps=2/255,target=all")
    assert every.outcomes[0].reached == (1, 2)
    assert every.shortfalls("class=scratch:100%") == []
    assert every.shortfalls("class=dent:1%")
    assert every.to_frame().label[0] == (0, 1)
    page = every.report().read_text(encoding="utf-8")
    assert all(
        text in page for text in ("scratch, dent", "no dent", "also rust", "Recall by class")
    )


def test_a_target_is_searched_in_an_image_with_another_label_wrong():
    attacks = [f"apgd:eps=2/255{aim}" for aim in ("", ",target=dent", ",target=rust")]
    result = audit(inspection_model([1.2, 0.9, -0.1]), IMAGE, [[1, 1, 1]], attacks)
    assert [o.status for o in result.outcomes] == ["already_wrong", "fooled", "already_wrong"]
    assert result.summary().clean_accuracy.count == 0


def top_k_optimum(weights, logits, k):
    """The most, within 2/255, by which class 0 can fall behind each of classes 1 to k."""
    gaps = (weights[1 : k + 1] - weights[0]).reshape(k, -1)
    bounds = [(-2, 2)] * gaps.shape[1] + [(None, None)]
    aim = [0] * gaps.shape[1] + [-1]
    return -linprog(aim, np.c_[-gaps, np.ones(k)], logits[1 : k + 1] - logits[0], bounds=bounds).fun


@pytest.mark.parametrize("attack", ["apgd:eps=2/255", "cascade:eps=2/255"])
@pytest.mark.parametrize(("k", "seed"), [(2, 0), (3, 1), (5, 2)])
def test_top_k_reaches_the_optimum_of_a_linear_program(attack, k, seed):
    weights = weights_for(k + 2, seed)
    logits = np.r_[0, -np.linspace(0, 0.5, k), -50]
    best = top_k_optimum(weights, logits, k)
    for share, status in ((0.97, "fooled"), (1.01, "not_found")):
        net = linear(weights, logits + (np.arange(k + 2) == 0) * share * best)
        [outcome] = audit(pa.load_model(net, top_k=k), IMAGE, [0], attack).outcomes
        assert outcome.status == status
        assert outcome.image is None or 0 not in np.argsort(-outputs_of(net, outcome.image))[:k]


def test_top_k_counts_a_label_in_second_place_as_right():
    model = pa.load_model(linear(weights_for(4), [9, 8, 0, -1]), top_k=2)
    result = audit(model, IMAGE.repeat(3, 0), [0, 1, 2], "fgsm:eps=1/255")
    assert [o.status for o in result.outcomes] == ["not_found", "not_found", "already_wrong"]
    with pytest.raises(pa.InputError, match="needs a model that answers one class"):
        pa.transfer(result, model)


RULES = [Rule(), Rule(top_k=2), Rule(top_k=3), Rule((0.2, 0.5, 0.5, 0.9), is_multi_label=True)]


@given(
    st.sampled_from(RULES),
    st.lists(st.lists(st.integers(-2, 2), min_size=4, max_size=4), min_size=2, max_size=2),
    st.sampled_from([None, 0, 1, 2]),
)
def test_the_search_s_margin_and_the_judge_s_answer_agree_even_on_ties(rule, rows, place):
    clean, changed = np.float32(rows)
    subject = Subject(answered(Sample(0, ""), clean, rule), IMAGE[0], clean, rule)
    search = Search(subject, None if place is None else subject.rivals[place], key=0)
    margin = criterion_for([search], 0, "cpu").margin(torch.from_numpy(changed[None]))
    assert bool(margin < 0) == search.is_met_by(search.answer_to(changed))


@pytest.mark.parametrize("attack", ATTACKS)
def test_a_confidence_is_reached_exactly_where_it_can_be_and_passes_no_gate(attack):
    weights = weights_for(1)
    gain = most_gain(weights[0], attack)
    net = linear(weights, [-0.1 * gain])
    for share, status in ((0.88, "fooled"), (0.91, "not_found")):
        option = f"{',' if ':' in attack else ':'}confidence={share * gain}"
        result = audit(net, IMAGE, [0], attack + option)
        [outcome] = result.outcomes
        assert outcome.status == status
        assert outcome.image is None or outputs_of(net, outcome.image) >= share * gain
    assert result.summary().accuracy == {}
    assert "cannot show accuracy" in result.shortfalls("1%")[0]


def test_each_image_is_sent_to_its_least_likely_class_or_to_the_one_given():
    net, images = linear(weights_for(4), [3, 2, 0, 1]), IMAGE.repeat(3, 0)
    result = audit(net, images, attacks="apgd:target=least-likely")
    assert [outcome.prediction for outcome in result.outcomes] == [2, 2, 2]
    result = audit(net, images, attacks="apgd:target=given", targets=[3, 0, 1])
    assert [outcome.prediction for outcome in result.outcomes] == [3, None, 1]
    assert result.shortfalls("target=given:50%")
    assert pa.transfer(result, net, progress=False).pairs[0].hits_target_class.count == 2
    for attack, targets in (("apgd:target=given", None), ("apgd", [1, 1, 1])):
        with pytest.raises(pa.InputError, match="target"):
            audit(net, images, attacks=attack, targets=targets)


@pytest.mark.parametrize("attack", [*ATTACKS, "pixel", "square:eps=2/255"])
def test_a_region_s_own_optimum_is_reached_and_nothing_else_changes(attack):
    weights, inside = weights_for(1), np.s_[1:3, 2:5]
    for share, status in ((0.97, "fooled"), (1.01, "not_found")):
        net = linear(weights, [-share * most_gain(weights[0][inside], attack)])
        [outcome] = audit(net, IMAGE, [0], attack, region=(1, 2, 2, 3)).outcomes
        assert outcome.status == status
        assert all(1 <= c.row < 3 and 2 <= c.column < 5 for c in outcome.changes)


def test_escalating_attacks_keep_to_a_region_in_files_too():
    model = pa.load_model(small_cnn(), size=8)
    result = audit(
        model,
        noise(4, 16, 16),
        attacks=["pixel:pixels=1,3", "cascade:eps=0.5,file=png"],
        region="2,4,4,4",
    )
    fooled = [outcome for outcome in result.outcomes if outcome.examples]
    assert {"file=png" in outcome.attack for outcome in fooled} == {True, False}
    for outcome in fooled:
        zoom = 2 if "file" in outcome.attack else 1
        assert all(2 <= c.row // zoom < 6 and c.column // zoom >= 4 for c in outcome.changes)


def two_classes():
    """Twelve images along the weights. Within 2/255, one good and two defect images can fall."""
    weights = weights_for(1)
    steps = np.array([-9, -7, -5, -4, -1, 4, 1, 1, 5, 7, 9, -3])
    images = (GREY + steps[:, None, None, None] * np.sign(weights)).astype(np.uint8)
    net = linear(weights, [logit(0.1)], torch.nn.Sigmoid)
    model = pa.load_model(net, threshold=0.1, classes=["good", "defect"])
    return model, images, np.repeat([0, 1], 6)


def test_sensitivity_and_specificity_are_shown_and_gated():
    result = audit(*two_classes(), "apgd:eps=2/255")
    clean, attacked = ([r.rate.count for r in t.values()] for t in result.summary().recall.values())
    assert (clean, attacked) == ([5, 5], [4, 3])
    assert "Sensitivity: recall of defect" in str(result)
    met = "linf=2/255,class=defect:50%", "class=good:66%", "clean:83%", "clean, class=defect: 83%"
    assert result.shortfalls(*met) == []
    missed = "linf=2/255,class=defect:51%", "class=good:67%", "clean:84%", "clean,class=good:84%"
    assert len(result.shortfalls(*missed)) == 4
    for bad in ("class=dent:1%", "linf=3/255,class=good:1%", "clean,pixels=1:1%", "file=jpeg:1%"):
        with pytest.raises(pa.InputError):
            result.shortfalls(bad)


def test_only_the_chosen_classes_are_attacked_and_a_resume_must_keep_to_them(tmp_path):
    job, options = (*two_classes(), "apgd:eps=2/255"), {"only": "defect", "out": tmp_path / "run"}
    assert audit(*job, limit=4, **options).to_frame().label.tolist() == [1] * 4
    assert audit(*job, **options).to_frame()["index"].sort_values().tolist() == [*range(6, 12)]
    for other in ({"only": "good"}, {"region": "0,0,2,2"}):
        with pytest.raises(pa.InputError, match="was begun with"):
            audit(*job, **options | other)


def test_a_gate_holds_for_files_as_well_as_for_the_input():
    model = pa.load_model(linear(weights_for(1), [-0.1]), size=SIDE)
    result = audit(model, flat(GREY, 12, 12), [0], ["fgsm:eps=1/255,file=png"])
    for threshold in ("50%", "linf=1/255:50%", "file=png,class=0:50%"):
        assert "in a PNG file is 0/1" in result.shortfalls(threshold)[0]


def test_a_judge_may_name_the_labels_that_it_finds():
    model = inspection_model([1.2, 0.9, -3])
    names = [[], ["scratch", "dent"]]
    for found, status in zip(names, ("already_wrong", "inconclusive"), strict=True):
        options = {"judge": lambda file, found=found: found}
        result = audit(model, IMAGE, [[1, 1, 0]], "apgd:eps=2/255,file=png", **options)
        assert result.outcomes[0].status == status


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1.5}, "between 0 and 1"),
        ({"threshold": 0.2}, "one threshold cannot choose among its 3 classes"),
        ({"threshold": [0.2, 0.3]}, "3 outputs, and 2 thresholds"),
        ({"top_k": 3}, "always right"),
        ({"top_k": 2, "threshold": 0.2}, "one or the other"),
        ({}, "say .*multi-label"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(options, message):
    with pytest.raises(pa.InputError, match=message):
        audit(pa.load_model(linear(weights_for(3), [1, 0, 0]), **options), IMAGE, [[1, 1, 0]])


@pytest.mark.parametrize(
    "table", ["file,rust,dent,scratch\na.png,0,1,1\n", "file,label\na.png,dent|scratch\n"]
)
def test_the_command_takes_a_table_of_several_labels_to_a_gate(
    table, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()
    Image.fromarray(IMAGE[0]).save("parts/a.png")
    (tmp_path / "parts/labels.csv").write_text(table)
    torch.save(inspection_model([1.2, 0.9, -0.1]).backend.module.state_dict(), "net.pt")
    (tmp_path / "net.py").write_text(
        "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(108, 3))"
    )
    command = "run net.py:net parts --weights net.pt --output multi-label --threshold 0.1 --json"
    command += f" --classes {','.join(LABELS)} -a apgd:eps=2/255 --fail-under 90%"
    for name, status in (("scratch", 0), ("dent", 1)):
        assert main([*command.split(), "--only", name, "--out", name]) == status
        rows = json.loads(capsys.readouterr().out)["recall_by_class"]
        assert [(row["class"], row["count"]) for row in rows] == [(name, 1), (name, 1 - status)]


@pytest.mark.parametrize(("only", "watched"), [((), [0, 1, 2]), ("dent", [1])])
def test_faults_count_the_labels_that_cross_their_threshold(only, watched):
    model = inspection_model([1.2, 0.9, -0.1])
    hot, places = IMAGE.repeat(SIDE**2, 0), np.arange(SIDE**2)
    hot[places, *np.divmod(places, SIDE)] = 255
    is_wrong = (expit(model.raw(hot)) > 0.1) != [1, 1, 0]
    found = pa.faults(model, IMAGE, [[1, 1, 0]], "hot", only=only, progress=False).to_frame()
    assert found["class"].tolist() == ["all", *([only] if only else LABELS[:2])]
    assert found.rate[0] == pytest.approx(is_wrong[:, watched].any(1).mean())
    assert 0 < found.rate[0] < 1


@pytest.mark.parametrize("attack", [*ATTACKS, "min-l2", "square:eps=2/255"])
def test_a_confident_label_that_moves_fast_is_not_hidden_by_nearer_ones(attack):
    weights = weights_for(4) * np.array([30, 0.01, 0.01, 0.01])[:, None, None, None]
    net = linear(weights, [0.7 * most_gain(-weights[0], attack), -1, -1.5, -2])
    model = pa.load_model(net, output="multi-label")
    assert audit(model, IMAGE, [[1, 0, 0, 0]], attack).outcomes[0].prediction == 0


def test_a_label_that_the_judge_never_finds_or_fails_on_has_not_held():
    def fails_without_scratch(file):
        image = np.array(Image.open(io.BytesIO(file)))
        found = expit(model.raw(image[None])[0]) > 0.1
        return found if found[0] else 1 / 0

    attack = "apgd:eps=2/255,target=all,file=png"
    for reach, judge in ((3, lambda file: ["dent"]), (0.9, fails_without_scratch)):
        model = inspection_model([reach, 0.9, -3])
        result = audit(model, IMAGE, [[1, 1, 0]], attack, judge=judge, allow_chance=True)
        assert len(result.shortfalls("class=scratch:50%", "50%")) == 2


def test_an_image_without_an_answer_counts_against_its_class():
    model, images, labels = two_classes()

    def fails_on_one(batch):
        return np.where((batch == images[10]).all((1, 2, 3))[:, None], np.nan, model.raw(batch))

    result = audit(pa.load_model(fails_on_one, threshold=0.1), images, labels, "random:queries=1")
    assert "4/6" in result.shortfalls("clean,class=1:80%")[0]


def test_an_image_that_is_its_own_target_is_no_sign_of_robustness():
    net, images = linear(weights_for(2), [1, 0]), IMAGE.repeat(3, 0)
    result = audit(net, images, attacks="apgd:target=given", targets=[0, 0, 1])
    assert "0/1" in result.shortfalls("target=given:50%")[0]


def test_columns_of_labels_are_matched_by_name_and_a_lone_one_is_refused():
    model, table = inspection_model([3, -3, -3]), pd.DataFrame([[0, 0, 1], [0, 1, 1]])
    table.columns = LABELS[::-1]
    assert audit(model, IMAGE.repeat(2, 0), table, "fgsm").to_frame().label.tolist() == [
        (0,),
        (0, 1),
    ]
    with pytest.raises(pa.InputError, match="one column of 0 and 1"):
        audit(model, IMAGE.repeat(2, 0), table.scratch, "fgsm")
