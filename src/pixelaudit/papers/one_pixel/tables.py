"""The paper's tables, with ours beside them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import pixelaudit as pa
from pixelaudit.metrics.rates import sign_test
from pixelaudit.papers.estimates import clustered_share, mean, mean_share, share
from pixelaudit.papers.one_pixel import published
from pixelaudit.papers.one_pixel.experiments import CIFAR, IMAGENET, KAGGLE, Experiments, Trial
from pixelaudit.report.tables import DASH, Grid

_SEARCHES = ("de", "pixel")
_SETTING = ["Network", "Data", "Pixels"]
_SIDES = ["Paper", *_SEARCHES]
_ASYMMETRIES = 3


def of(lab: Experiments) -> Iterator[Grid]:
    yield _accuracy(lab)
    yield from _untargeted(lab)
    yield from _targeted(lab)
    yield from (_reach(lab), _asymmetries(lab), _same_images(lab))
    yield from _costs(lab)
    yield from (_against_random(lab), _rivals(lab))


def class_pairs(lab: Experiments, trial: Trial) -> Counter[tuple[int, int]]:
    return Counter((o.label or 0, other) for o in lab.attacked(trial) for other in o.reached)


def settings(lab: Experiments, is_targeted: bool, pixels: int | None = None) -> list[Trial]:
    found = [t for t in lab.results if t[3:] == ("de", is_targeted) and pixels in (None, t.pixels)]
    return sorted(found, key=lambda t: ([CIFAR, KAGGLE, IMAGENET].index(t.data), t.pixels))


def _beside(
    lab: Experiments,
    title: str,
    trials: Sequence[Trial],
    paper: Callable[[Trial], str],
    ours: Callable[[Trial], str],
    note: str = "",
) -> Grid:
    rows = [
        [*_setting(lab, t), paper(t), *(ours(t._replace(method=name)) for name in _SEARCHES)]
        for t in trials
    ]
    return Grid(title, [*_SETTING, *_SIDES], rows, note)


def _for_all_targets(lab: Experiments, setting: Trial) -> Iterator[Trial]:
    return filter(lab.is_for_all_targets, (setting._replace(method=name) for name in _SEARCHES))


def _setting(lab: Experiments, trial: Trial) -> list[str]:
    return [lab.titles[trial.network], trial.data, str(trial.pixels)]


def _paper(figures: Mapping[Any, Any], column: int, form: str = "{:g}%") -> Callable[[Trial], str]:
    return lambda trial: form.format(figures[trial[:3]][column]) if trial[:3] in figures else DASH


def _success(outcomes: Sequence[pa.Outcome]) -> str:
    return share(outcome.status == pa.Status.FOOLED for outcome in outcomes)


def _confidence_of(lab: Experiments, trial: Trial) -> str:
    return mean_share(example.confidence for o in lab.attacked(trial) for example in o.examples)


def _accuracy(lab: Experiments) -> Grid:
    rows = []
    for network, title in lab.titles.items():
        trial = Trial(IMAGENET, network, 1, "pixel")
        outcomes = lab.results.get(trial, lab.results.get(Trial(CIFAR, network, 1, "fgsm")))
        judged = [o.sample for o in outcomes.outcomes if o.sample.digest] if outcomes else []
        right = share(sample.prediction == sample.label for sample in judged)
        rows.append([title, f"{published.ACCURACY[network]}%", right])
    return Grid("Clean accuracy", ["Network", "Paper", "Ours"], rows)


def _untargeted(lab: Experiments) -> Iterator[Grid]:
    trials, figures = settings(lab, False), published.UNTARGETED
    rates = _paper({key: (row[2],) for key, row in published.TARGETED.items()} | figures, 0)
    note = (
        "Of the images that the network gets right. Kaggle's have no labels, so predictions stand "
        "in; there, the paper counts an image if any of nine targeted attacks succeeds."
    )
    yield _beside(
        lab, "Untargeted success", trials, rates, lambda t: _success(lab.attacked(t)), note
    )
    note = (
        "The winning class's probability, over successes. pixel stops at its first success, as de "
        "does on CIFAR-10. Elsewhere de goes on until the true class is under 5%."
    )
    ours = partial(_confidence_of, lab)
    yield _beside(lab, "Untargeted confidence", trials, _paper(figures, 1), ours, note)


def _targeted(lab: Experiments) -> Iterator[Grid]:
    def success(trial: Trial) -> str:
        if not lab.is_for_all_targets(trial):
            return _success(lab.attacked(trial))
        others = lab.results[trial].info.classes - 1
        return clustered_share((len(o.reached) / others for o in lab.attacked(trial)), others)

    def any_target(trial: Trial) -> str:
        return _success(lab.attacked(trial)) if lab.is_for_all_targets(trial) else DASH

    trials, figures = settings(lab, True), published.TARGETED
    note = (
        "pixel tries all nine targets. de tries one random target an image, or all with --full. "
        "n counts images."
    )
    yield _beside(lab, "Targeted success", trials, _paper(figures, 0), success, note)
    note = "On Kaggle's images de goes on until the target is above 90%."
    ours = partial(_confidence_of, lab)
    yield _beside(lab, "Targeted confidence", trials, _paper(figures, 1), ours, note)
    yield _beside(lab, "Fooled by any target", trials, _paper(figures, 2), any_target)


def _reach(lab: Experiments) -> Grid:
    rows = []
    for setting in settings(lab, True):
        figures = published.TARGETED.get(setting[:3])
        paper = f"{9 * figures[0] / 100:.2f}" if figures else DASH
        for trial in _for_all_targets(lab, setting):
            counts = [len(outcome.reached) for outcome in lab.attacked(trial)]
            spread = " ".join(map(str, np.bincount(np.array(counts, int), minlength=10)))
            rows.append([*_setting(lab, trial), trial.method, paper, mean(counts, ".2f"), spread])
    headings = [*_SETTING, "Search", "Paper", "Ours", "Images that reach 0, 1, ... 9"]
    note = "The paper's mean is nine times its targeted rate."
    return Grid("Classes that an image can reach", headings, rows, note)


def _asymmetries(lab: Experiments) -> Grid:
    rows = []
    for setting in settings(lab, True, pixels=1):
        for trial in _for_all_targets(lab, setting):
            pairs, name = class_pairs(lab, trial), lab.results[trial].info.class_name
            uneven = [(n, pairs[b, a], a, b) for (a, b), n in pairs.items() if n > pairs[b, a]]
            for there, back, a, b in sorted(uneven, key=lambda p: p[1] - p[0])[:_ASYMMETRIES]:
                chance = sign_test(there, back)
                figures = [str(there), str(back), f"{chance:.2f}"]
                rows.append(
                    [*_setting(lab, trial), trial.method, f"{name(a)} to {name(b)}", *figures]
                )
    note = (
        "The paper names ship to airplane, on NiN. p is a sign test, with no allowance for having "
        "picked these among 45 pairs, or for classes of unequal size."
    )
    headings = [*_SETTING, "Search", "Pair", "There", "Back", "p"]
    return Grid("The least even class pairs", headings, rows, note)


def _same_images(lab: Experiments) -> Grid:
    rows = []
    for trial in settings(lab, False):
        ours = {o.index: o for o in lab.attacked(trial._replace(method="pixel"))}
        theirs = [outcome for outcome in lab.attacked(trial) if outcome.index in ours]
        sides = theirs, [ours[outcome.index] for outcome in theirs]
        fooled = [str(sum(o.status == pa.Status.FOOLED for o in side)) for side in sides]
        queries = [f"{sum(o.queries for o in side):,}" for side in sides]
        rows.append([*_setting(lab, trial), str(len(theirs)), *fooled, *queries])
    headings = ["Images", "de fools", "pixel fools", "de's queries", "pixel's queries"]
    return Grid("Both searches on the same images", [*_SETTING, *headings], rows)


def _costs(lab: Experiments) -> Iterator[Grid]:
    def evaluations(trial: Trial) -> str:
        return mean(outcome.queries for outcome in lab.attacked(trial) if outcome.examples)

    def distortion(trial: Trial) -> str:
        changes = (change for outcome in lab.attacked(trial) for change in outcome.changes)
        return mean((np.abs(np.subtract(c.after, c.before)).mean() for c in changes), most=255)

    trials = settings(lab, False, pixels=1)
    for column, (title, ours) in enumerate(
        [("Mean evaluations", evaluations), ("Mean change of a channel, of 255", distortion)]
    ):
        paper = _paper(published.COST, column, "{:,}")
        note = "Over untargeted successes."
        yield _beside(lab, title, trials, paper, ours, note)


def _against_random(lab: Experiments) -> Grid:
    rows = []
    for random in (trial for trial in lab.results if trial.method == "random"):
        for method in ("de", "random", "pixel"):
            trial = random._replace(method=method)
            figures = published.AGAINST_RANDOM.get(method, {}) if trial.data == KAGGLE else {}
            rate, sure = (f"{v:g}%" for v in figures[trial.network]) if figures else (DASH, DASH)
            outcomes, cap = lab.attacked(trial), lab.results[trial].attacks[0].queries
            cells = [f"{cap:,}", rate, _success(outcomes), sure, _confidence_of(lab, trial)]
            rows.append([*_setting(lab, trial)[:2], method, *cells])
    headings = ["Search", "Budget", "Paper's success", "Ours", "Paper's confidence", "Ours"]
    note = (
        "One pixel, untargeted, with de and random on the same images. The paper allows 80,000. "
        "random and pixel stop at their first success, which lowers their confidence."
    )
    return Grid("Evolution against random search", [*_SETTING[:2], *headings], rows, note)


def _rivals(lab: Experiments) -> Grid:
    rows = []
    for network in (trial.network for trial in lab.results if trial.method == "lsa"):
        for method in (*_SEARCHES, "lsa", "fgsm"):
            outcomes = lab.attacked(trial := Trial(CIFAR, network, 1, method))
            figures = published.RIVALS.get(method, {}).get(network)
            paper = f"{figures[0]:g}%, {figures[1]:g}%, {figures[2]:,}" if figures else DASH
            pixels = mean(outcome.size.pixels for outcome in outcomes if outcome.size)
            ours = _success(outcomes), _confidence_of(lab, trial), pixels
            rows.append([lab.titles[network], method, paper, *ours])
    headings = ["Network", "Attack", "Paper's three", "Success", "Confidence", "Pixels"]
    note = "Untargeted, on CIFAR-10. The paper gives no epsilon for FGSM; ours is 16/255."
    return Grid("Against local search and FGSM", headings, rows, note)
