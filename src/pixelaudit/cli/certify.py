"""The commands that certify a model, and save it with its defences."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pixelaudit as pa
from pixelaudit.cli import options as o
from pixelaudit.cli.output import new_folder, present_run, show


@o.with_model_options
def certify(
    model: o.ModelSource,
    data: Annotated[Path, Argument(help="Images, as for run.")],
    pixels: Annotated[
        int | None, Option(metavar="N", help="Default: those of --defence masking, or else 1.")
    ] = None,
    attack: Annotated[
        list[str] | None,
        Option(
            "--attack", "-a", metavar="NAME:KEY=VALUE,...", help="For the images that are left."
        ),
    ] = None,
    labels: o.Labels = None,
    first_label: o.FirstLabel = None,
    out: o.RunOut = None,
    limit: Annotated[int | None, Option(metavar="N", help="A seeded sample of N images.")] = None,
    only: o.Only = None,
    region: o.Region = None,
    seed: o.Seed = 0,
    fail_under: o.FailUnder = None,
    as_json: o.Json = False,
    evaluator: o.EvaluatorName = "auto",
    batch_size: o.BatchSize = None,
    ray: o.Ray = None,
    workers: o.Workers = None,
    bits: o.Bits = None,
    window: o.Window = None,
    allow_chance: o.AllowChance = False,
    *,
    settings: o.ModelOptions,
) -> int:
    """Prove that no change to a few pixels alters an answer: behind masking, or on grey images."""
    folder, attacks = (out or new_folder("certify")).expanduser(), attack or []
    defences = map(pa.defences.parse, settings.defence or ())
    usual = next((d.pixels for d in defences if isinstance(d, pa.defences.Masking)), 1)
    pa.check_job([f"certify:pixels={pixels or usual}", *attacks], folder, fail_under or ())
    dataset = pa.open_data(data, labels, bits=bits, window=window, first_label=first_label)

    def job() -> "pa.Result":
        return pa.certify(
            settings.load(model), dataset, pixels=pixels, attacks=attacks, seed=seed, limit=limit,
            out=folder, evaluator=evaluator, batch_size=batch_size, allow_chance=allow_chance,
            ray=ray, workers=workers, only=only.split(",") if only else (), region=region,
        )  # fmt: skip

    return present_run(job, folder, as_json, fail_under or ())


@o.with_model_options
def save(
    model: o.ModelSource,
    file: Annotated[Path, Argument(help="A new .onnx or .pt2 file.")],
    data: Annotated[
        Path | None, Option(metavar="PATH", help="Images to compare the file and the model on.")
    ] = None,
    as_json: o.Json = False,
    *,
    settings: o.ModelOptions,
) -> None:
    """Write a model with its preprocessing and defences as a file that runs without pixelaudit."""
    with redirect_stdout(sys.stderr):
        path = pa.save_model(settings.load(model), file, data)
    text = f"Saved {path}. It takes floats (N, C, H, W) in 0..255, and gives logits."
    show({"file": str(path)}, lambda _: text, as_json)
