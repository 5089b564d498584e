"""The two papers' experiments."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import pixelaudit as pa
from pixelaudit.cli import options as o
from pixelaudit.cli.output import show
from pixelaudit.core.errors import InputError

app = typer.Typer()


@app.callback(invoke_without_command=True)
def _papers(context: typer.Context) -> None:
    """Run a paper's experiments, and set its figures beside ours."""
    if context.invoked_subcommand is None:
        print(context.get_help())


Out = Annotated[Path, Option(metavar="DIR", help="The same command goes on after a stop.")]
Full = Annotated[bool, Option("--full", help="The paper's sizes. They want a GPU.")]
Tiny = Annotated[bool, Option("--tiny", help="Only to see that it works.")]
Scale = Annotated[float, Option(metavar="X", help="Multiplies the number of images.")]
Model = Annotated[str, Option(metavar="MODEL", help="Any other is labelled as a stand-in.")]


@app.command()
def one_pixel(
    cifar: Annotated[str, Option(metavar="DATA", help="CIFAR-10's test set.")] = "cifar10",
    kaggle: Annotated[
        Path | None, Option(metavar="DATA", help="Images of Kaggle's CIFAR-10 test set.")
    ] = None,
    imagenet: Annotated[
        Path | None, Option(metavar="DATA", help="Labelled ImageNet validation images.")
    ] = None,
    alexnet: Model = "torchvision:alexnet",
    network: Annotated[
        list[str] | None, Option(metavar="allconv|nin|vgg16", help="Default: all three.")
    ] = None,
    out: Out = Path("runs/one-pixel"),
    full: Full = False,
    tiny: Tiny = False,
    scale: Scale = 1,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Reproduce "One Pixel Attack for Fooling Deep Neural Networks"."""
    found = pa.reproduce_one_pixel(
        cifar, kaggle=kaggle, imagenet=imagenet, alexnet=alexnet, networks=network, out=out,
        size=_size(full, tiny), scale=scale, seed=seed, device=device,
    )  # fmt: skip
    show(found.as_dict(), found.text, as_json)


@app.command()
def pixel_forensics(
    imagenet: Annotated[Path, Argument(help="Labelled ImageNet validation images.")],
    labels: o.Labels = None,
    inception: Model = "timm:inception_v3.tv_in1k",
    resnet: Model = "timm:resnet50.tv_in1k",
    vgg: Model = "timm:vgg19.tv_in1k",
    out: Out = Path("runs/pixel-forensics"),
    full: Full = False,
    tiny: Tiny = False,
    scale: Scale = 1,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Reproduce "Delving into the pixels of adversarial samples", as it ran and soundly."""
    found = pa.reproduce_pixel_forensics(
        imagenet, labels, inception=inception, resnet=resnet, vgg=vgg, out=out,
        size=_size(full, tiny), scale=scale, seed=seed, device=device,
    )  # fmt: skip
    show(found.as_dict(), found.text, as_json)


def _size(full: bool, tiny: bool) -> Any:
    if full and tiny:
        raise InputError("give --full or --tiny, and not both")
    return "full" if full else "tiny" if tiny else "default"
