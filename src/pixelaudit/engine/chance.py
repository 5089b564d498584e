"""Stops a run whose model and labels do not belong together, before it gives a wrong figure."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pixelaudit.analysis.rates import Rate
from pixelaudit.core.errors import InputError
from pixelaudit.engine.failures import Watch
from pixelaudit.engine.prepare import Setup
from pixelaudit.engine.subjects import read_item, subjects
from pixelaudit.engine.verify import Judge

_FEWEST, _MOST, _STEP = 10, 200, 10


def require_better_than_chance(setup: Setup, indices: Sequence[int]) -> None:
    """Looks at random images until the accuracy is clearly above chance, or 200 have been seen."""
    if setup.label_of is None or len(indices) < _FEWEST:
        return
    order = np.random.default_rng(0).permutation(len(indices))[:_MOST].tolist()
    judge, watch = Judge(setup.model, _STEP, setup.model.logits), Watch(setup.model, setup.first)
    chance = 1 / setup.classes.count
    pairs: list[tuple[int, int]] = []
    for start in range(0, len(order), _STEP):
        items = [read_item(setup, indices[place]) for place in order[start : start + _STEP]]
        samples = [subject.sample for subject in subjects(judge, watch, items)]
        pairs += [(s.label or 0, s.prediction) for s in samples if s.prediction is not None]
        accuracy = Rate(sum(label == prediction for label, prediction in pairs), len(pairs))
        if accuracy.interval[0] > chance + 0.1 * (1 - chance):
            return
    is_near = (accuracy.value or 0) <= chance + 0.1 * (1 - chance)
    if is_near and accuracy.interval[1] < chance + 0.5 * (1 - chance):
        how = "very low" if accuracy.interval[0] > 2 * chance else "near chance"
        raise InputError(
            f"{setup.model.name} gets {accuracy.count} of {accuracy.total} clean images right, "
            f"which is {how}.{_likeliest(pairs)} Check that the labels count from 0 and are "
            "in the model's order (--classes); its mean, std, scale and channel order; its size; "
            "and its weights. --allow-chance goes on regardless"
        )


def _likeliest(pairs: list[tuple[int, int]]) -> str:
    [(shift, shifted)] = Counter(label - prediction for label, prediction in pairs).most_common(1)
    [(favourite, answers)] = Counter(prediction for _, prediction in pairs).most_common(1)
    if answers > 0.8 * len(pairs) and len({label for label, _ in pairs}) > 1:
        return f" It nearly always answers class {favourite}, as with wrong preprocessing."
    if abs(shift) == 1 and shifted > 0.6 * len(pairs):
        return f" The labels are mostly one {'above' if shift > 0 else 'below'} its answers."
    repeats = sum(count for count in Counter(pairs).values() if count > 2)
    is_consistent = repeats > 0.7 * len(pairs) and len(set(pairs)) < 3 * len(dict(pairs))
    return " Its answers follow the labels, as with another order of classes." * is_consistent
