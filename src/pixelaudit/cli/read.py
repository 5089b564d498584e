"""The commands that work from stored runs alone. None of them imports PyTorch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pixelaudit as pa
from pixelaudit.cli import options as o
from pixelaudit.cli.output import present, refresh_report, show


def report(run: o.RunFolder, fail_under: o.FailUnder = None, as_json: o.Json = False) -> int:
    """Write RUN/report.html again, and print the summary. The run may be under way."""
    result = pa.open_run(run)
    if not result.attacks and not fail_under:  # `faults` began it
        found = pa.open_faults(result)
        show(found.as_dict(), found.text, as_json)
        refresh_report(result)
        return 0
    status = present(result, as_json, fail_under or ())
    return status if fail_under else 0


def compare(
    a: Annotated[Path, Argument(metavar="A", help="The run to compare with.")],
    b: Annotated[Path, Argument(metavar="B", help="The other. Its report gets the table.")],
    as_json: o.Json = False,
) -> None:
    """Give the difference in accuracy between two runs, image by image, with its interval."""
    found = pa.compare(a, later := pa.open_run(b))
    show(found.as_dict(), found.text, as_json)
    refresh_report(later)


def export(
    run: o.RunFolder,
    file: Annotated[Path, Argument(metavar="FILE", help="A .csv, .parquet or .json file.")],
    force: Annotated[bool, Option("--force", help="Replace FILE if it exists.")] = False,
) -> None:
    """Write a row for each of a run's outcomes."""
    written = pa.open_run(run).export(file, overwrite=force)
    show({}, lambda _: str(written), as_json=False)
