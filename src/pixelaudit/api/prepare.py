"""The steps before an audit, for programs that do work of their own around one."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pixelaudit.api import audit
from pixelaudit.attacks.suite import STANDARD, file_suite, standard_suite
from pixelaudit.core.resize import frame
from pixelaudit.data import Dataset, open_data
from pixelaudit.engine.check import checked
from pixelaudit.engine.prepare import prepare as set_up
from pixelaudit.metrics.gate import Threshold
from pixelaudit.models import Model, as_model
from pixelaudit.store import RunReader
from pixelaudit.store.folder import holds_run, require_room_for_run

if TYPE_CHECKING:
    from pixelaudit.models.torch_module import TorchBackend


def check_job(
    attacks: Sequence[str], out: str | os.PathLike[str], thresholds: Sequence[str] = ()
) -> None:
    """Refuse attacks, a folder or thresholds that cannot work, without waiting for a model."""
    known = audit.parse_attacks(attacks)
    require_room_for_run(folder := Path(out).expanduser())
    if STANDARD in attacks:
        known += [*standard_suite((32, 32, 3)), *standard_suite((224, 224, 3)), *file_suite()]
    stored = RunReader(folder).attacks if thresholds and holds_run(folder) else []
    searches = [(attack.threat_model, attack.target) for attack in known]
    searches += [(record.threat_model, record.target) for record in stored]
    for threshold in thresholds:
        Threshold.parse(threshold).require_among(searches)


def prepare(
    model: Any, images: Any, labels: Any = None, *, limit: int | None = None, seed: int = 0
) -> tuple[Model, Dataset]:
    """Check a model against data as `audit` does, and return both as an audit would use them.

    The data's `read` gives an image as the model gets it, and `read_label` its class's index.
    """
    dataset = open_data(images, labels)
    indices = dataset.sample(limit, seed)
    setup = checked(set_up(as_model(model), dataset, indices, []), indices, allow_chance=False)
    framed = Dataset(
        dataset.source,
        dataset.names,
        lambda index: frame(setup.dataset.read(index), setup.model.framing),
        setup.first.shape[2],
        read_label=setup.label_of,
        has_model_indices=True,
    )
    return setup.model.for_inputs, framed


def torch_backend(model: Model) -> "TorchBackend | None":
    """A PyTorch model's network with its preprocessing, whose `forward` takes grey levels."""
    from pixelaudit.models.torch_module import TorchBackend

    return model.backend if isinstance(model.backend, TorchBackend) else None
