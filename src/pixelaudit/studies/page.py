"""What the studies that a run holds add to its page."""

from pathlib import Path

from markupsafe import Markup

from pixelaudit.report.figures import as_svg
from pixelaudit.report.html import write_report
from pixelaudit.report.pages import render, write_page
from pixelaudit.report.privacy import private_paths
from pixelaudit.report.tables import Grid
from pixelaudit.report.wording import model_in_words
from pixelaudit.store import RunReader
from pixelaudit.studies.compare.result import stored_comparisons
from pixelaudit.studies.defend.result import stored_evaluation
from pixelaudit.studies.faults.counts import stored_measurements
from pixelaudit.studies.faults.result import FaultRates
from pixelaudit.studies.inspect.result import inspection_parts, stored_inspections
from pixelaudit.studies.transfer.result import Transfer, stored_pairs


def write_with_studies(run: RunReader, path: Path) -> None:
    measurements = stored_measurements(run)
    faults = [
        part for m in reversed(measurements) for part in _fault_parts(FaultRates(m, run.info))
    ]
    data = [measurement.data for measurement in measurements]
    if not run.attacks:
        write_page(
            "faults.html.jinja", path, private=private_paths(run, data), info=run.info,
            model=model_in_words(run.info), parts=faults,
        )  # fmt: skip
        return
    pairs, inspections, defences = (
        stored_pairs(run),
        stored_inspections(run),
        stored_evaluation(run),
    )
    sections = {
        "Transfer": Transfer(pairs, []).parts() if pairs else [],
        "Pixels": [p for name, f in inspections.items() for p in inspection_parts(f, f"{name}: ")],
        "Defences": defences.parts() if defences.rows else [],
        "Faults": faults,
        "Comparisons": [part for found in stored_comparisons(run) for part in found.parts()],
    }
    models = [name for pair in pairs for name in (pair.source, pair.target)]
    shown = {name: parts for name, parts in sections.items() if parts}
    write_report(run, path, shown, [*models, *data])


def _fault_parts(found: FaultRates) -> list[Grid | str]:
    maps = Markup(render("fault_maps.html.jinja", svg=as_svg(found.figure())))
    errors = [f"Error in {name}: {reason}" for name, reason in found.errors()]
    return [*found.parts(), *errors, maps]
