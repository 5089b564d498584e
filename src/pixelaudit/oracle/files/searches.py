"""Runs any attack on photos. To the attack and its oracle, a photo's cells are the image."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from pixelaudit.core.errors import ModelError
from pixelaudit.core.outcome import model_failed
from pixelaudit.core.threat import ThreatModel
from pixelaudit.core.upload import Upload
from pixelaudit.models.service import Service
from pixelaudit.oracle.access import Access
from pixelaudit.oracle.files.confirmation import FileJudge
from pixelaudit.oracle.files.route import Route
from pixelaudit.oracle.oracle import Report, run_attack
from pixelaudit.oracle.search import Search

if TYPE_CHECKING:
    from pixelaudit.attacks import Attack


def run_on_files(
    attack: "Attack", upload: Upload, access: Access, service: Service | None,
    searches: Iterator[Search], report: Report,
) -> None:  # fmt: skip
    """Each search's clean image is a photo. They differ in size, so they take turns."""
    model = access.model
    assert model.framing.size is not None
    cap = attack.query_cap_on_photos((*model.framing.size, model.framing.channels or 3))
    for search in searches:
        subject = search.subject
        try:
            route = Route(subject.clean, upload, model.framing, attack, access.region)
        except ModelError as error:
            search.failure = model_failed(error)
        else:
            cells = route.cells
            judge = FileJudge(
                model, search=search, photo=subject.clean, cells=cells, upload=upload,
                service=service,
            )  # fmt: skip
            search.subject = replace(subject, clean=cells.image)
            search.allowance = min(search.allowance or cap, cap)
            run_attack(
                attack.on_cells(cells.area), access.behind(route, judge), iter([search]),
                lambda _, under_way: report([], under_way),
            )  # fmt: skip
            search.subject = subject
            _hand_over_files(search, judge, attack.threat_model)
        report([search], 0)


def _hand_over_files(search: Search, judge: FileJudge, threat: ThreatModel) -> None:
    """The limit is checked again, on the photo itself."""
    files = {target: judge.as_file(example) for target, example in search.examples.items()}
    search.examples = {target: e for target, e in files.items() if threat.admits(e.size)}
    search.was_too_large |= len(search.examples) < len(files)
