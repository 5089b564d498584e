"""The commands that train a model."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pixelaudit as pa
from pixelaudit.cli import options as o
from pixelaudit.cli.output import show

TrainSet = Annotated[str, Argument(metavar="DATA", help="Labelled images, as for run.")]
TestSet = Annotated[
    Path | None,
    Option(metavar="DATA", help="Images to test on. Default: a tenth of DATA, or CIFAR-10's own."),
]


def train(
    network: Annotated[str, Argument(metavar="allconv|nin|vgg16")],
    data: TrainSet,
    test: TestSet = None,
    labels: o.Labels = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Default: NAME.safetensors; for vgg16, in the cache."),
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Default: the recipe's.")] = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    bits: o.Bits = None,
    window: o.Window = None,
    as_json: o.Json = False,
) -> None:
    """Train one of the one-pixel paper's networks. The same command goes on after a stop."""
    trained = pa.train(
        network, data, labels, test=test, out=out, epochs=epochs, seed=seed, device=device,
        bits=bits, window=window,
    )  # fmt: skip
    show(trained.as_dict(), lambda _: str(trained), as_json)


@o.with_model_options
def harden(
    model: o.ModelSource,
    data: TrainSet,
    attack: Annotated[
        str | None,
        Option(
            "--attack",
            "-a",
            metavar="NAME:KEY=VALUE",
            help="Such as pgd:eps=2/255. Default: pixel; with --defence masking, certify.",
        ),
    ] = None,
    test: TestSet = None,
    labels: o.Labels = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Default: NAME-hardened.safetensors, beside --weights."),
    ] = None,
    epochs: Annotated[
        float | None, Option(metavar="N", help="Default: one, and at least 200 steps.")
    ] = None,
    limit: Annotated[int, Option(metavar="N", help="Images for each audit.")] = 500,
    seed: o.Seed = 0,
    bits: o.Bits = None,
    window: o.Window = None,
    allow_chance: o.AllowChance = False,
    as_json: o.Json = False,
    *,
    settings: o.ModelOptions,
) -> None:
    """Fine-tune a PyTorch model against an attack, write new weights, and audit them."""
    with redirect_stdout(sys.stderr):
        hardened = pa.harden(
            settings.load(model), data, labels, attack, test=test, out=out, epochs=epochs,
            limit=limit, seed=seed, bits=bits, window=window, allow_chance=allow_chance,
        )  # fmt: skip
    show(hardened.as_dict(), hardened.text, as_json)
