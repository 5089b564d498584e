"""Transfer as tables, for the terminal and the page."""

from collections import defaultdict
from collections.abc import Sequence

from pixelaudit.metrics.transfer import Pair, named_by_size
from pixelaudit.report.tables import DASH, Grid, as_text, number, percent, with_interval

_LEGEND = (
    "Transfer is the share of the examples that the target gets wrong, with its 95% interval. It "
    "includes the images that it gets wrong anyway; the last rates leave those out. Noise is a "
    "random change of the same size."
)
_STOPPED_EARLY = (
    "A row that is named by the size of its examples stopped at the first success, so it says "
    "nothing about the attack's budget."
)


def transfer_grids(pairs: Sequence[Pair]) -> list[Grid]:
    by_models: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    pairs = named_by_size(pairs)  # stored rows may be older than these names
    for pair in pairs:
        by_models[pair.source, pair.target].append(pair)
    grids = [_rates(own) for own in by_models.values()]
    rows = {(pair.source, pair.attack): pair for pair in pairs}
    headings = ["Source", "Attack", "Pixels", "L2", "L-inf", "SSIM", "Blank or noise"]
    grids.append(Grid("The examples, on average", headings, list(map(_sizes, rows.values()))))
    if len(by_models) > 1:
        targets = list(dict.fromkeys(pair.target for pair in pairs))
        cells = {(pair.source, pair.attack, pair.target): percent(pair.transfer) for pair in pairs}
        matrix = [[*row, *(cells.get((*row, t), DASH) for t in targets)] for row in rows]
        grids.append(Grid("Transfer, source by target", ["Source", "Attack", *targets], matrix))
    return grids


def _rates(pairs: Sequence[Pair]) -> Grid:
    columns = {
        "Attack": [pair.attack for pair in pairs],
        "Examples": [f"{pair.transfer.total:,}" for pair in pairs],
        "Transfer": [with_interval(pair.transfer) for pair in pairs],
        "Noise": [percent(pair.noise) for pair in pairs],
        "Wrong anyway": [percent(pair.wrong_when_clean) for pair in pairs],
    }
    if any(pair.unnatural.count for pair in pairs):
        columns["Without blank and noise"] = [with_interval(p.transfer_if_natural) for p in pairs]
    if any(pair.hits_target_class.total for pair in pairs):
        columns["To the target class"] = [percent(pair.hits_target_class) for pair in pairs]
    columns["If right when clean"] = [with_interval(pair.transfer_if_right) for pair in pairs]
    columns["Noise, likewise"] = [percent(pair.noise_if_right) for pair in pairs]
    title = f"Transfer from {pairs[0].source} to {pairs[0].target}"
    return Grid(title, list(columns), list(zip(*columns.values(), strict=True)))


def _sizes(pair: Pair) -> list[str]:
    linf = DASH if pair.mean_linf is None else f"{255 * pair.mean_linf:.1f}/255"
    sizes = number(pair.mean_pixels, ",.1f"), number(pair.mean_l2, ".3f"), linf
    return [
        pair.source,
        pair.attack,
        *sizes,
        number(pair.mean_ssim, ".4f"),
        percent(pair.unnatural),
    ]


def transfer_notes(pairs: Sequence[Pair]) -> list[str]:
    doubtful = dict.fromkeys(
        pair.target for pair in pairs if pair.wrong_when_clean.interval[0] > 0.5
    )
    stopped_early = any(pair.stopped_early for pair in pairs)
    return [
        *(
            f"{target} gets most of the clean images wrong, so its rates say little. Check its "
            "size, mean, std and the order of its classes."
            for target in doubtful
        ),
        *([_STOPPED_EARLY] if stopped_early else []),
        _LEGEND,
    ]


def transfer_text(pairs: Sequence[Pair], notes: Sequence[str], width: int = 120) -> str:
    return as_text([*transfer_grids(pairs), *notes, *transfer_notes(pairs)], width)
