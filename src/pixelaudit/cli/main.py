"""The commands. Each imports what it needs only when it runs."""

import json
import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Argument, Option

import pixelaudit
from pixelaudit.cli import options as o
from pixelaudit.core.errors import InputError, ModelError

if TYPE_CHECKING:
    from pixelaudit.api.result import Result

BAD_INPUT, SOME_ERRORS, INTERRUPTED = 2, 3, 130

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Find out how easily an image classifier is fooled, and get the proof."""
    if version or context.invoked_subcommand is None:
        print(f"pixelaudit {pixelaudit.__version__}" if version else context.get_help())
        raise typer.Exit


@app.command()
def run(
    model: o.ModelSource,
    data: Annotated[
        Path, Argument(help="An image, a folder, class folders, an .npz or a CIFAR-10 batch.")
    ],
    attack: Annotated[
        list[str] | None,
        Option(
            "--attack",
            "-a",
            metavar="NAME:KEY=VALUE,...",
            help="pixel (the default), pixel-grad, de, random, corners, lsa or sparse-rs, as in "
            "pixel:pixels=3,target=all,queries=500. May be repeated.",
        ),
    ] = None,
    out: o.Out = None,
    limit: Annotated[
        int | None, Option(metavar="N", help="Audit a seeded sample of N images.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="Fixes the sample and the searches.")] = 0,
    as_json: o.Json = False,
    size: o.Size = None,
    mean: o.Mean = None,
    std: o.Std = None,
    scale: o.Scale = None,
    bgr: o.Bgr = False,
    channels: o.Channels = None,
    weights: o.Weights = None,
    classes: o.ClassNames = None,
    output: o.Output = None,
    device: o.Device = "auto",
    evaluator: o.EvaluatorName = "auto",
    precision: o.PrecisionName = "auto",
    batch_size: o.BatchSize = None,
) -> int:
    """Attack a model on some images, and write the examples and a report."""
    from pixelaudit.api.audit import DEFAULT_ATTACKS, audit, parse_attacks
    from pixelaudit.data import open_data
    from pixelaudit.store import refuse_used_folder

    # What is quick to check comes before the model, which takes seconds to load.
    attacks = parse_attacks(attack or DEFAULT_ATTACKS)
    folder = out or _new_folder("run")
    refuse_used_folder(folder)
    dataset = open_data(data)
    with redirect_stdout(sys.stderr):  # whatever the user's model prints must not spoil the JSON
        loaded = o.model_from(
            model, mean, std, classes, size=size, scale=scale, bgr=bgr, channels=channels,
            weights=weights, output=output, device=device,
        )  # fmt: skip
        result = audit(
            loaded, dataset, attacks=attacks, seed=seed, limit=limit, out=folder,
            evaluator=cast(Any, evaluator), precision=cast(Any, precision), batch_size=batch_size,
        )  # fmt: skip
    return _present(result, as_json)


@app.command("map")
def map_(
    model: o.ModelSource,
    image: Annotated[Path, Argument(help="One image.")],
    out: o.Out = None,
    stride: Annotated[
        int | None,
        Option(metavar="N", help="Probe every Nth row and column. Default: up to 1,024 positions."),
    ] = None,
    as_json: o.Json = False,
    size: o.Size = None,
    mean: o.Mean = None,
    std: o.Std = None,
    scale: o.Scale = None,
    bgr: o.Bgr = False,
    channels: o.Channels = None,
    weights: o.Weights = None,
    classes: o.ClassNames = None,
    output: o.Output = None,
    device: o.Device = "auto",
    evaluator: o.EvaluatorName = "auto",
) -> None:
    """Draw where one pixel does most harm to an image, and towards which class."""
    from pixelaudit.data import open_data
    from pixelaudit.store import refuse_used_folder

    folder = out or _new_folder("map")
    refuse_used_folder(folder)
    dataset = open_data(image)
    with redirect_stdout(sys.stderr):
        loaded = o.model_from(
            model, mean, std, classes, size=size, scale=scale, bgr=bgr, channels=channels,
            weights=weights, output=output, device=device,
        )  # fmt: skip
        harm = pixelaudit.pixel_map(loaded, dataset, stride=stride, evaluator=cast(Any, evaluator))
    picture, facts = harm.save(folder), harm.as_dict()
    print(json.dumps({"picture": str(picture), **facts}) if as_json else f"{harm}\nMap: {picture}")


@app.command()
def demo(out: o.Out = None, as_json: o.Json = False) -> int:
    """Find the fewest pixels that fool ResNet-18 on sample photographs."""
    from pixelaudit.api.demo import demo as run_demo

    return _present(run_demo(out or _new_folder("demo")), as_json)


@app.command()
def report(run: Annotated[Path, Argument(help="A run's folder.")], as_json: o.Json = False) -> int:
    """Write RUN/report.html again, and print the summary."""
    _present(pixelaudit.open_run(run), as_json)
    return 0


def _new_folder(kind: str) -> Path:
    stem = f"{kind}-{datetime.now():%Y%m%d-%H%M%S}"
    folders = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def _present(result: "Result", as_json: bool) -> int:
    from pixelaudit.report.text import summary_text

    page, summary = result.report(), result.summary()
    for name, reason in result.store.errors(limit=10):
        print(f"error in {name}: {reason}", file=sys.stderr)
    if as_json:
        print(json.dumps({"run": str(result.folder), "report": str(page), **summary.as_dict()}))
    else:
        print(summary_text(summary, shutil.get_terminal_size((100, 24)).columns))
        print(f"Report: {page}")
    return SOME_ERRORS if summary.errors else 0


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return int(app(arguments, prog_name="pixelaudit", standalone_mode=False) or 0)
    except InputError as error:
        return _fail(str(error), BAD_INPUT)
    except ModelError as error:
        return _fail(f"the model failed during the run: {error}", SOME_ERRORS)
    except typer.Abort:
        return INTERRUPTED
    except typer.TyperException as error:
        return _fail(error.format_message(), BAD_INPUT)


def _fail(message: str, status: int) -> int:
    print(f"error: {' '.join(message.splitlines())}", file=sys.stderr)
    return status
