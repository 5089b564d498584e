"""Phrases that the terminal and the page share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from pixelaudit.core.outcome import Outcome
from pixelaudit.core.text import counted
from pixelaudit.core.threat import ThreatModel, threat_model
from pixelaudit.metrics.accuracy import change_in_words
from pixelaudit.metrics.rates import Rate
from pixelaudit.metrics.summary import AttackSummary, Summary
from pixelaudit.report.tables import DASH
from pixelaudit.store import RunInfo

_MOST_ROWS, _MOST_ALERTS = 8, 5


def accuracy_rows(summary: Summary, is_thinned: bool = True) -> list[tuple[str, Rate]]:
    """Clean accuracy and the controls, then each threat model's, and last the targeted ones."""
    rows = [("none", summary.clean_accuracy)]
    rows += [(f"none, saved again as {upload}", rate) for upload, rate in summary.controls.items()]
    for target, curve in [(None, summary.accuracy), *summary.targeted.items()]:
        threats = _thinned(list(curve)) if is_thinned else curve
        rows += [(change_in_words(threat, target), curve[threat]) for threat in threats]
    return rows


def _thinned(curves: list[ThreatModel]) -> list[ThreatModel]:
    """A long curve keeps both of its ends."""
    kept = []
    for _, group in groupby(curves, key=lambda threat: threat.within(None)):
        threats = list(group)
        last = len(threats) - 1
        steps = {round(step * last / (_MOST_ROWS - 1)) for step in range(_MOST_ROWS)}
        kept += [threats[step] for step in sorted(steps)]
    return kept


def alerts(summary: Summary) -> Iterator[str]:
    """What a reader must know before any figure."""
    for found in summary.shortcuts[:_MOST_ALERTS]:
        yield (
            f"The pixel at row {found.row}, column {found.column} is behind {found.images:,} of "
            f"the {counted(found.fooled, 'image')} that a few pixels fooled, which is far more "
            f"than chance allows. Its commonest colour is {found.colour}, and it turned "
            f"{found.alike:,} of them into {summary.info.class_name(found.prediction)}. That is a "
            "backdoor, or a shortcut that the model has learnt."
        )
    if summary.inconclusive:
        yield (
            f"A search was inconclusive on {counted(summary.inconclusive, 'image')}: it could "
            "learn nothing from the model's answers. Such an image is left out of that search's "
            "figures, and counts as wrong in a gate."
        )


def cautions(summary: Summary) -> Iterator[str]:
    if summary.controls:
        judge = summary.info.judge
        yield (
            "A file's budget holds on the full-size photo, before compression. It counts only if "
            f"its own bytes fool {f'the judge {judge}' if judge else 'the model'}, and the clean "
            "photo saved in the same way does not. Rows without a file are at the network's input."
        )
    if any(own.attack.target not in (None, "all") for own in summary.attacks):
        yield (
            "A targeted row counts only the images of other classes than its target, and says "
            "nothing about other wrong answers."
        )
    yield "Not found is not robust: a longer search may fool more. Intervals are 95%."


def answer(summary: Summary) -> Iterator[tuple[str, str, str]]:
    """The finding in plain sentences, each in three parts, of which the second is its figure."""
    clean, has_labels = summary.clean_accuracy, summary.info.labels == "given"
    if not clean.total:
        yield "No image has a result", "", "."
    elif has_labels:
        yield "It gets ", f"{clean.value:.1%}", f" of {counted(clean.total, 'image')} right."
    for threat, rate in summary.headline.items():
        change = {
            "pixels": f"{threat.budget} changed",
            "linf": f"no value moved by over {255 * (threat.limit or 0):.0f} of 255 levels",
            "l2": f"a perturbation within {threat.budget}",
        }[threat.norm]
        if summary.controls:
            change += f" in an uploaded {threat.upload}" if threat.upload else " at its input"
        if has_labels:
            yield f"With {change}, it gets at most ", f"{rate.value:.1%}", "."
        else:
            overturned = f"{rate.total - rate.count:,} of {counted(rate.total, 'image')}"
            yield f"With {change}, its answer was overturned on ", overturned, "."
    for target, curve in summary.targeted.items():
        threat, rate = min(curve.items(), key=lambda row: row[1].value or 0)
        if rate.total:
            change = change_in_words(threat, target)
            others = f" of the {counted(rate.total, 'image')} that are not its target already."
            yield f"With {change}, it keeps at most ", f"{rate.value:.1%}", others


def searches(summary: Summary) -> Iterator[str]:
    """A line for each kind of attack: its threat models, and how hard it tried."""
    kinds = defaultdict(list)
    for attack in (own.attack for own in summary.attacks):
        unit = "passes of the model" if attack.counts_gradients else "queries"
        aim = "" if attack.target is None else f" and target ({attack.target})"
        limit = f"up to {attack.queries:,} {unit} for each image{aim}"
        smallest = "the fewest pixels" if attack.norm == "pixels" else "the smallest perturbation"
        threat = smallest if attack.threat_model.limit is None else attack.threat_model.budget
        place = f" on {attack.upload} files" if attack.upload else ""
        kinds[attack.text.split(":")[0] + place, limit].append(threat)
    for (name, limit), threats in kinds.items():
        yield f"{name}, for {', '.join(dict.fromkeys(threats))}: {limit}."


def effort(summary: AttackSummary) -> str:
    """Mean queries an image against the cap, and gradient passes if there were any."""
    per_target = " a target" if summary.attack.target == "all" else ""
    cap = f"of {summary.attack.queries:,}"
    if summary.attack.counts_gradients:
        return f"{summary.mean_gradients + summary.mean_queries:,.0f} {cap} passes{per_target}"
    text = f"{summary.mean_queries:,.0f} {cap}{per_target}"
    if round(summary.mean_gradients):
        text += f", {counted(round(summary.mean_gradients), 'gradient')}"
    return text


def typical_change(summary: AttackSummary) -> str:
    """The median size of its examples, in the attack's own norm."""
    median = getattr(summary, f"median_{summary.attack.norm}")
    return DASH if median is None else str(threat_model(summary.attack.norm, median))


def labels_in_words(info: RunInfo, labels: Sequence[int]) -> str:
    return ", ".join(map(info.class_name, labels)) or "no label"


def spent(outcome: Outcome) -> str:
    if outcome.queries:
        return f"{outcome.queries:,} {'query' if outcome.queries == 1 else 'queries'}"
    return counted(outcome.gradients, "gradient") if outcome.gradients else "from another budget"


def model_in_words(info: RunInfo) -> str:
    """What the model is fed and what it gives, so that a wrong guess is seen at once."""
    settings, (height, width, channels) = info.model_settings, info.size
    colours = "grey" if channels == 1 else "BGR" if settings.get("bgr") else "RGB"
    steps = [f"{height}x{width} {colours}"]
    steps += filter(None, [info.geometry])
    if "mean" in settings:
        mean, std = (",".join(f"{v:.6g}" for v in settings[key]) for key in ("mean", "std"))
        steps.append(f"scaled to 0..{settings['scale']:g}")
        if (mean, std) != ("0", "1"):
            steps.append(f"normalised with mean {mean} and std {std}")
    else:
        steps.append("as 8-bit pixels")
    chosen = f", in its output {settings['output_name']!r}" if "output_name" in settings else ""
    output = f"Scores: {info.output} for {info.classes:,} classes"
    if info.is_multi_label:
        output = f"Scores: one for each of {info.classes:,} labels"
    if info.output == "labels":
        output = f"Output: the answer alone, out of {info.classes:,} classes"
    return f"Input: {', '.join(steps)}. {output}{chosen}."
