"""The commands that attack a model."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

import pixelaudit as pa
from pixelaudit.cli import options as o
from pixelaudit.cli.output import (
    new_folder,
    present,
    present_run,
    show,
)
from pixelaudit.core.files import refuse_used_folder

_ATTACK_HELP = (
    "A few pixels: pixel, pixel-grad, de, random, corners, lsa, sparse-rs. L-inf and L2: fgsm, "
    "pgd, apgd, square, min-l2, cw-l2, cw-linf. As in pixel:pixels=3,target=all or "
    "pgd:eps=2/255,4/255. With file=jpeg or file=png it attacks the uploaded photo. May be "
    "repeated. Default: standard, a suite of all these kinds."
)


@o.with_model_options
def run(
    model: o.ModelSource,
    data: Annotated[
        Path,
        Argument(
            help="An image, a folder, an .npy, .npz or Parquet file, a CIFAR-10 batch, or cifar10."
        ),
    ],
    attack: Annotated[
        list[str] | None, Option("--attack", "-a", metavar="NAME:KEY=VALUE,...", help=_ATTACK_HELP)
    ] = None,
    labels: o.Labels = None,
    first_label: o.FirstLabel = None,
    out: o.RunOut = None,
    limit: Annotated[
        int | None, Option(metavar="N", help="Audit a seeded sample of N images.")
    ] = None,
    only: o.Only = None,
    targets: Annotated[
        str | None,
        Option(
            metavar="FILE", help="A class for each image, as --labels takes it, for target=given."
        ),
    ] = None,
    region: o.Region = None,
    judge: Annotated[
        str | None,
        Option(
            metavar="FILE.py:NAME",
            help="Your serving code: a function from a file's bytes to its class. It has the last "
            "word on each file.",
        ),
    ] = None,
    seed: o.Seed = 0,
    fail_under: o.FailUnder = None,
    as_json: o.Json = False,
    evaluator: o.EvaluatorName = "auto",
    precision: o.PrecisionName = "auto",
    batch_size: o.BatchSize = None,
    ray: o.Ray = None,
    workers: o.Workers = None,
    bits: o.Bits = None,
    window: o.Window = None,
    allow_chance: o.AllowChance = False,
    *,
    settings: o.ModelOptions,
) -> int:
    """Attack a model on some images, and write the examples and a report."""
    attacks, folder = attack or ["standard"], (out or new_folder("run")).expanduser()
    # What is quick to check comes before the model, which takes seconds to load.
    pa.check_job(attacks, folder, fail_under or ())
    dataset = pa.open_data(data, labels, bits=bits, window=window, first_label=first_label)
    aims = None
    if targets is not None:
        aims = pa.open_data(data, targets, bits=bits, window=window, first_label=first_label)

    def job() -> "pa.Result":
        return pa.audit(
            settings.load(model), dataset, attacks=attacks, seed=seed, limit=limit, out=folder,
            evaluator=cast(Any, evaluator), precision=cast(Any, precision),
            batch_size=batch_size, allow_chance=allow_chance, judge=judge, ray=ray,
            workers=workers, only=only.split(",") if only else (), targets=aims, region=region,
        )  # fmt: skip

    return present_run(job, folder, as_json, fail_under or ())


@o.with_model_options
def map_(
    model: o.ModelSource,
    image: Annotated[Path, Argument(help="One image.")],
    out: o.Out = None,
    stride: Annotated[
        int | None,
        Option(metavar="N", help="Probe every Nth row and column. Default: up to 1,024 positions."),
    ] = None,
    as_json: o.Json = False,
    evaluator: o.EvaluatorName = "auto",
    bits: o.Bits = None,
    window: o.Window = None,
    allow_chance: o.AllowChance = False,
    *,
    settings: o.ModelOptions,
) -> None:
    """Draw where one pixel does most harm to an image, and towards which class."""

    refuse_used_folder(folder := out or new_folder("map"))
    dataset = pa.open_data(image, bits=bits, window=window)
    with redirect_stdout(sys.stderr):
        harm = pa.pixel_map(
            settings.load(model), dataset, stride=stride, evaluator=cast(Any, evaluator),
            allow_chance=allow_chance,
        )  # fmt: skip
    picture = harm.save(folder)
    show({"picture": str(picture), **harm.as_dict()}, lambda _: f"{harm}\nMap: {picture}", as_json)


def demo(out: o.Out = None, as_json: o.Json = False) -> int:
    """Find the fewest pixels that fool ResNet-18 on sample photographs."""

    return present(pa.demo(out or new_folder("demo")), as_json)
