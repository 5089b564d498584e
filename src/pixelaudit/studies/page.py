"""What the studies that a run holds add to its page."""

from pathlib import Path

from pixelaudit.report.html import write_report
from pixelaudit.store import RunReader
from pixelaudit.studies.compare.result import stored_comparisons
from pixelaudit.studies.defend.result import stored_evaluation
from pixelaudit.studies.inspect.result import inspection_parts, stored_inspections
from pixelaudit.studies.transfer.result import Transfer, stored_pairs


def write_with_studies(run: RunReader, path: Path) -> None:
    pairs, inspections, defences = (
        stored_pairs(run),
        stored_inspections(run),
        stored_evaluation(run),
    )
    sections = {
        "Transfer": Transfer(pairs, []).parts() if pairs else [],
        "Pixels": [p for name, f in inspections.items() for p in inspection_parts(f, f"{name}: ")],
        "Defences": defences.parts() if defences.rows else [],
        "Comparisons": [part for found in stored_comparisons(run) for part in found.parts()],
    }
    models = [name for pair in pairs for name in (pair.source, pair.target)]
    write_report(run, path, {name: parts for name, parts in sections.items() if parts}, models)
