"""The commands that study what an attack left."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pixelaudit as pa
from pixelaudit.cli import options as o
from pixelaudit.cli.output import new_folder, refresh_report, show
from pixelaudit.core.errors import InputError
from pixelaudit.core.files import refuse_used_folder


@o.with_model_options
def transfer(
    run: o.RunFolder,
    rest: Annotated[
        list[str],
        Argument(
            metavar="[RUN]... MODEL...",
            help="More runs, and the models. With several models, the model options apply to "
            "those that bring no preprocessing of their own.",
        ),
    ],
    as_json: o.Json = False,
    batch_size: o.BatchSize = None,
    allow_chance: o.AllowChance = False,
    *,
    settings: o.ModelOptions,
) -> None:
    """Measure how often a run's examples fool other models."""

    folders = [item for item in rest if Path(item).is_dir()]
    runs = [pa.open_run(folder) for folder in (str(run), *folders)]
    if not (sources := [item for item in rest if item not in folders]):
        raise InputError("name a model after the runs")
    with redirect_stdout(sys.stderr):
        found = pa.transfer(
            runs, settings.load_all(sources), batch_size=batch_size, allow_chance=allow_chance
        )
    show(found.as_dict(), found.text, as_json)
    for result in runs:
        refresh_report(result)


def inspect(
    clean: Annotated[
        Path, Argument(help="A folder, an image, an .npy or an .npz; or a run's folder, alone.")
    ],
    perturbed: Annotated[Path | None, Argument(help="The same, after the attack.")] = None,
    eps: Annotated[
        str | None, Option(metavar="8/255", help="The attack's limit, on the 0..1 scale.")
    ] = None,
    norm: Annotated[str, Option(metavar="linf|l2", help="The norm of --eps.")] = "linf",
    pixels: Annotated[
        int | None, Option(metavar="N", help="The limit of a few-pixel attack.")
    ] = None,
    space: Annotated[
        str | None,
        Option(metavar="NAME", help="Of float arrays: pixel, unit, caffe, tf (-1..1) or imagenet."),
    ] = None,
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="With --std: another space, on the 0..1 scale.")
    ] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="See --mean.")] = None,
    show_in: Annotated[
        str | None, Option(metavar="NAME", help="The space of the statistics. Default: --space.")
    ] = None,
    attack: Annotated[
        str | None, Option("--attack", "-a", metavar="NAME", help="For a run: only this attack.")
    ] = None,
    bits: o.Bits = None,
    window: o.Window = None,
    out: o.Out = None,
    as_json: o.Json = False,
) -> None:
    """Check adversarial examples from any tool for faults, and show what they did to the pixels."""

    refuse_used_folder(folder := out or new_folder("inspect"))
    if perturbed is None and (eps or pixels):
        raise InputError("a budget is for two sets of images: give CLEAN and PERTURBED")
    if perturbed is None:
        shown = show_in or space or "pixel"
        found = pa.inspect_run(clean, attack, show_in=shown, progress=True)
    elif attack:
        raise InputError("--attack is for a run's folder, given alone")
    else:
        found = pa.inspect(
            clean, perturbed, eps=eps, norm=norm, pixels=pixels, space=space, show_in=show_in,
            mean=o.numbers_in("--mean", mean), std=o.numbers_in("--std", std), progress=True,
            bits=bits, window=window,
        )  # fmt: skip
    plots = found.save(folder)
    text = found.text
    show(found.as_dict() | {"plots": str(plots)}, lambda w: f"{text(w)}\nPlots: {plots}", as_json)
    if perturbed is None:
        refresh_report(pa.open_run(clean))


@o.with_model_options
def defend(
    run: o.RunFolder,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="Default: loaded as the run names it.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="Clean images. Default: those that the run kept.")
    ] = None,
    labels: Annotated[
        str | None, Option(metavar="FILE", help="Those of --data, as for run.")
    ] = None,
    bits: o.Bits = None,
    window: o.Window = None,
    other: Annotated[
        str | None,
        Option(metavar="MODEL", help="A second architecture, for the disagreement detector."),
    ] = None,
    detector: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="range-gap, midpoint-shift, zero-count, disagreement, feature-squeezing, "
            "isolated-pixel or mask-disagreement, or a saved detector's file. "
            "With this or --defence, only those named are measured.",
        ),
    ] = None,
    attack: Annotated[
        list[str] | None,
        Option("--attack", "-a", metavar="NAME:KEY=VALUE,...", help="Default: the run's."),
    ] = None,
    limit: Annotated[int, Option(metavar="N", help="Images for each fresh attack.")] = 100,
    false_positive_rate: Annotated[
        float, Option(metavar="SHARE", help="What the detectors' thresholds are fitted to.")
    ] = 0.05,
    paper_thresholds: Annotated[
        bool, Option("--paper-thresholds", help="The paper's fixed ones, for its four detectors.")
    ] = False,
    as_json: o.Json = False,
    *,
    settings: o.ModelOptions,
) -> None:
    """Measure defences and detectors on a run, and attack them afresh."""

    result, defences = pa.open_run(run), settings.defence
    settings = replace(settings, defence=None)
    if model is None and settings != o.ModelOptions(device=settings.device):
        raise InputError("the model options go with --model")
    is_all = not (defences or detector)
    with redirect_stdout(sys.stderr):
        found = pa.defend(
            result, settings.load(model) if model else None, data, labels,
            defences=None if is_all else defences or [],
            detectors=None if is_all else detector or [],
            attacks=attack, other=other, bits=bits, window=window, limit=limit,
            false_positive_rate=false_positive_rate, paper_thresholds=paper_thresholds,
            device=settings.device,
        )  # fmt: skip
    show(found.as_dict(), found.text, as_json)
    refresh_report(result)
