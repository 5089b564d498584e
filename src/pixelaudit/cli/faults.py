"""The command that measures sensor faults."""

import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

import pixelaudit as pa
from pixelaudit.cli import options as o
from pixelaudit.cli.output import (
    BELOW_THRESHOLD,
    INTERRUPTED,
    SOME_ERRORS,
    new_folder,
    refresh_report,
    say,
    show,
)
from pixelaudit.core.errors import InputError

_FAULT_HELP = (
    "hot, dead or stuck, with pixels, rows or columns: hot:pixels=1,5 or dead:rows=1. With "
    "on=original it lies on the image before resizing. May be repeated. Default: one hot, dead and "
    "stuck pixel, a dead row and a dead column."
)
_TRIALS_HELP = "Placements on each image. Default: all where that is affordable, or else 256."
_GATE_HELP = (
    "Exit with status 1 if a fault changes more of the answers: 1%, dead:rows=1:5%, "
    "class=defect:1% or dead:rows=1,class=defect:5%. May be repeated."
)


@o.with_model_options
def faults(
    model: o.ModelSource,
    data: Annotated[Path, Argument(help="Images, as for run.")],
    fault: Annotated[
        list[str] | None, Option("--fault", "-f", metavar="NAME:KEY=VALUE,...", help=_FAULT_HELP)
    ] = None,
    labels: o.Labels = None,
    first_label: o.FirstLabel = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="A new folder, or a run of this model. Default: one in runs/."),
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", help="A seeded sample of N images.")] = None,
    only: o.Only = None,
    trials: Annotated[str | None, Option(metavar="N|all", help=_TRIALS_HELP)] = None,
    seed: o.Seed = 0,
    fail_over: Annotated[list[str] | None, Option(metavar="[FAULT:]SHARE", help=_GATE_HELP)] = None,
    as_json: o.Json = False,
    evaluator: o.EvaluatorName = "auto",
    batch_size: o.BatchSize = None,
    bits: o.Bits = None,
    window: o.Window = None,
    allow_chance: o.AllowChance = False,
    *,
    settings: o.ModelOptions,
) -> int:
    """Measure how often hot, dead or stuck pixels, or a dead row or column, change the answer."""
    folder, thresholds = (out or new_folder("faults")).expanduser(), fail_over or []
    dataset = pa.open_data(data, labels, bits=bits, window=window, first_label=first_label)
    try:
        with redirect_stdout(sys.stderr):  # what the user's model prints must not spoil the JSON
            found = pa.faults(
                settings.load(model), dataset, faults=fault, seed=seed, limit=limit, out=folder,
                trials=int(trials) if trials and trials.isdecimal() else cast(Any, trials),
                thresholds=thresholds, evaluator=cast(Any, evaluator), batch_size=batch_size,
                allow_chance=allow_chance, only=only.split(",") if only else (),
            )  # fmt: skip
    except KeyboardInterrupt:
        with suppress(InputError):  # it was stopped before there was a run
            refresh_report(pa.open_run(folder))
            say(f"Stopped. The same command with --out {folder} goes on.")
        return INTERRUPTED
    for name, reason in found.errors():
        say(f"error in {name}: {reason}")
    shortfalls = found.shortfalls(*thresholds)
    facts = {"run": str(folder.resolve()), **found.as_dict()}
    show(facts | ({"shortfalls": shortfalls} if thresholds else {}), found.text, as_json)
    refresh_report(pa.open_run(folder))
    for shortfall in shortfalls:
        say(f"failed: {shortfall}")
    return BELOW_THRESHOLD if shortfalls else SOME_ERRORS if found.errors() else 0
