"""The published searches follow their descriptions."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import audit, constant, drive, flat, needs_white_pixels, noise, rendered

import pixelaudit as pa
from pixelaudit.attacks import Corners, DifferentialEvolution, LocalSearch, SparseRS
from pixelaudit.attacks.l0.de import three_others
from pixelaudit.core.logits import softmax
from pixelaudit.oracle.batch import Streams


def brightness(images):
    """Class 0 loses a logit for each white pixel's worth of light, from a lead of 30."""
    light = images.reshape(len(images), -1).sum(axis=1) / 765
    return np.stack([30 - light, np.zeros(len(images))], axis=1)


def test_de_has_the_paper_s_settings_and_start():
    asks, search = drive(DifferentialEvolution(), flat(0, 20, 30)[0], constant)
    assert [len(ask.slots) for ask in asks] == [400] * 101
    assert (search.queries, len(search.history), search.reason) == (40_400, 101, "last generation")

    [start], _ = drive(
        DifferentialEvolution(population=4000, generations=0), flat(0, 20, 30)[0], constant
    )
    rows, columns = np.divmod(start.positions[:, 0], 30)
    assert (set(rows), set(columns)) == (set(range(20)), set(range(30)))
    assert (rows.mean(), columns.mean()) == pytest.approx((9.5, 14.5), abs=0.4)
    # N(128, 127) has 15.8% of its mass beyond each end of the range.
    assert ((start.colours == 0).mean(), (start.colours == 255).mean()) == pytest.approx(
        (0.158, 0.159), abs=0.012
    )


def test_de_is_rand_1_without_crossover_and_each_child_meets_its_parent():
    size, clean = 6, flat(0, 200, 200)[0]
    asks, _ = drive(DifferentialEvolution(population=size, generations=12), clean, brightness)
    vectors = [
        np.column_stack([*np.divmod(ask.positions[:, 0], 200), ask.colours[:, 0]]) for ask in asks
    ]
    members = vectors[0]
    for children in vectors[1:]:
        for index, child in enumerate(children):
            others = np.delete(members, index, axis=0)
            mutants = [a + 0.5 * (b - c) for a, b, c in itertools.permutations(others, 3)]
            misses = np.abs(np.clip(mutants, 0, [199, 199, 255, 255, 255]) - child).max(axis=1)
            assert misses.min() <= 1.5  # what rounding to whole numbers can hide
        brighter = children[:, 2:].sum(axis=1) > members[:, 2:].sum(axis=1)
        members = np.where(brighter[:, None], children, members)


@given(st.integers(4, 30), st.integers(0, 100))
def test_de_mixes_three_distinct_others(count, seed):
    picks = three_others(count, Streams(torch.tensor([seed])))[:, 0]
    assert all(len({index, *column}) == 4 for index, column in enumerate(picks.T.tolist()))
    assert 0 <= picks.min() <= picks.max() < count


def test_de_records_the_best_probability_of_each_generation():
    clean = flat(0)[0]
    asks, search = drive(
        DifferentialEvolution(population=8, generations=6), clean, brightness, target=1
    )
    best = [softmax(brightness(rendered(ask)))[:, 1].max() for ask in asks]
    assert search.history == pytest.approx(np.maximum.accumulate(best), rel=1e-6, abs=0)


def test_de_stop_rules():
    def misses(images):
        return np.linalg.norm(images - np.array([90.0, 160, 60]), axis=3).min(axis=(1, 2))

    def steep(images):
        return np.stack([np.full(len(images), 3.0), 9 - misses(images) / 6], axis=1)

    def run(options):
        attack = f"de:population=20,generations=60,{options}"
        return audit(steep, flat(0), [0], attack).outcomes[0]

    label, confident, never = (run(f"stop={rule}") for rule in ("label", "confidence", "never"))
    assert label.queries < confident.queries < never.queries == 1220
    assert label.history[-1] < 0.5
    assert confident.history[-1] <= 0.05 < confident.history[-2]
    assert confident.examples[0].confidence >= 0.95
    aimed = run("stop=confidence,target=1")
    assert aimed.history[-1] >= 0.9 > aimed.history[-2]
    assert len(never.history) == 61


@pytest.mark.parametrize("channels", [1, 3])
def test_corners_tries_each_position_with_each_corner_once(channels):
    asks, _ = drive(Corners(), noise(1, 7, 11, channels)[0], constant)
    tried = [
        (position, tuple(colour))
        for ask in asks
        for position, colour in zip(ask.positions[:, 0], ask.colours[:, 0], strict=True)
    ]
    colours = itertools.product((0, 255), repeat=channels)
    assert sorted(tried) == sorted(itertools.product(range(77), colours))


@pytest.mark.parametrize("name", ["pixel", "pixel-grad", "de", "random", "corners", "sparse-rs"])
def test_each_search_uses_the_pixels_it_is_given(name):
    attacks = [f"{name}:pixels={pixels},queries=4000" for pixels in (2, 3)]
    two, three = audit(needs_white_pixels(2.8), flat(0), [0], attacks).outcomes
    assert (two.status, three.status, len(three.changes)) == ("not_found", "fooled", 3)


def test_sparse_rs_follows_its_schedule():
    asks, _ = drive(SparseRS(pixels=200, queries=1000), flat(9, 40, 40)[0], constant)
    # Nothing improves on a constant model, so each ask is a change to the first.
    replaced = [len(set(ask.positions[0]) - set(asks[0].positions[0])) for ask in asks]
    at = [1, 5, 6, 20, 21, 51, 101, 201, 401, 601, 801, 999]
    assert [replaced[query] for query in at] == [30, 30, 15, 15, 12, 10, 7, 6, 5, 4, 3, 3]
    assert all(len(set(ask.positions[0])) == 200 for ask in asks)
    assert set(np.concatenate([ask.colours for ask in asks], axis=None)) == {0, 255}


def test_lsa_probes_a_tenth_then_changes_five_a_round_and_looks_around_them():
    clean = flat(100, 40, 40)[0]
    asks, _ = drive(
        LocalSearch(rounds=2, radius=2), clean, lambda x: brightness(x) + np.array([999, 0])
    )
    probes, changed, around = asks[:3]
    assert len(probes.slots) == 160
    [image] = rendered(changed)
    centres = np.argwhere((image != clean).any(2))
    assert image[tuple(centres.T)].tolist() == [[86, 86, 86]] * 5  # 127.5 - 1.5 * 27.5
    near = {p for p in range(1600) if (np.abs(centres - divmod(p, 40)).max(axis=1) <= 2).any()}
    assert set(around.positions[:, 0]) == near


def test_lsa_wraps_round_the_range_and_keeps_to_its_pixels():
    [outcome] = audit(needs_white_pixels(4), flat(0), [0], "lsa:pixels=5").outcomes
    assert (outcome.status, len(outcome.changes)) == ("fooled", 5)
    assert min(change.after[0] for change in outcome.changes) == 191  # 127.5 - 1.5 * 127.5 + 255


@pytest.mark.parametrize(
    "text",
    [
        "pixel:pixels=min,queries=7",
        "de:pixels=3,target=0,stop=never",
        "sparse-rs:pixels=1,p_init=0.2",
        "pixel:pixels=1,target=tabby cat",
        "lsa:pixels=750",
        "de:pixels=1,population=5,scale=0.7,stop=confidence,target_above=0.8",
    ],
)
def test_the_text_form_reads_back(text):
    assert str(pa.attacks.parse(text)) == text


def test_attacks_are_frozen_typed_values():
    attack = pa.attacks.parse(" pixel: pixels = 3 , target=2")
    assert attack == pa.attacks.Pixel(pixels=3, target=np.int64(2))
    with pytest.raises(ValueError, match="frozen"):
        attack.pixels = 4
