"""The commands that study what an attack left. Each imports what it needs only when it runs."""

import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

import pixelaudit
from pixelaudit.cli import options as o
from pixelaudit.cli.output import present, refresh_report, show
from pixelaudit.core.errors import InputError

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]


def report(run: RunFolder, as_json: o.Json = False) -> None:
    """Write RUN/report.html again, and print the summary."""
    present(pixelaudit.open_run(run), as_json)


@o.with_model_options
def transfer(
    run: RunFolder,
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
    *,
    settings: o.ModelOptions,
) -> None:
    """Measure how often a run's examples fool other models."""
    from pixelaudit.report.transfer import transfer_text

    folders = [item for item in rest if Path(item).is_dir()]
    runs = [pixelaudit.open_run(folder) for folder in (str(run), *folders)]
    if not (sources := [item for item in rest if item not in folders]):
        raise InputError("name a model after the runs")
    with redirect_stdout(sys.stderr):
        found = pixelaudit.transfer(runs, settings.load_all(sources), batch_size=batch_size)
    show(found.as_dict(), partial(transfer_text, found.pairs, found.notes), as_json)
    for result in runs:
        refresh_report(result)
