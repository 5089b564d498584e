"""`harden`: a sturdier copy of a model, and the audit that shows how much."""

import copy
import itertools
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pixelaudit.api.audit import audit
from pixelaudit.api.result import open_run
from pixelaudit.attacks import Attack, parse
from pixelaudit.core.errors import InputError, ModelError, one_line, require_whole
from pixelaudit.core.files import refuse_used_file, slug
from pixelaudit.data import open_data
from pixelaudit.engine.check import checked
from pixelaudit.engine.prepare import prepare
from pixelaudit.models import Model, as_model
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.models.weights import require_safetensors, save_weights
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.store.folder import holds_run
from pixelaudit.studies.compare.measure import compare
from pixelaudit.studies.harden.result import Hardened
from pixelaudit.training.checkpoint import Checkpoint
from pixelaudit.training.hardener import BATCH, Hardener
from pixelaudit.training.splits import accuracy_of, read_both, split

_FEWEST_STEPS = 200


@torch.inference_mode(False)
@torch.enable_grad()
def harden(
    model: Any,
    images: Any,
    labels: Any = None,
    attack: str | Attack = "pixel",
    *,
    test: Any = None,
    out: str | os.PathLike[str] | None = None,
    epochs: float | None = None,
    limit: int = 500,
    seed: int = 0,
    bits: int | None = None,
    window: tuple[float, float] | str | None = None,
    allow_chance: bool = False,
    progress: bool = True,
) -> Hardened:
    """Fine-tune a copy of a PyTorch model against a threat model, and audit it before and after.

    `attack` gives the threat model, and makes both audits, on `limit` images of `test`; without
    `test`, a tenth is held out. The default is one epoch, and at least 200 steps. The weights
    go to `out`, by default beside the old ones. The same call goes on after a stop.
    """
    attack, old = parse(attack), as_model(model)
    seed, limit = require_whole("seed", seed, least=0), require_whole("limit", limit)
    _require_fit(old, attack, epochs)
    weights = _beside(old) if out is None else Path(out).expanduser()
    require_safetensors(weights)
    refuse_used_file(weights)
    (dataset, indices), _ = parts = split(images, labels, test, seed, bits=bits, window=window)
    setup = prepare(old, dataset, indices, [attack])
    if setup.model.output == "labels":
        raise InputError(f"hardening needs scores, and {old.name} gives only its answer")
    setup.model.require_one_class("hardening")
    checked(setup, indices, allow_chance)
    old = setup.model
    train_set, test_set = read_both(parts, old.framing, setup.classes)

    backend = copy.deepcopy(old.backend)
    assert isinstance(backend, TorchBackend)
    provenance = old.provenance.with_weights(weights)
    new = replace(old, backend=backend, name=f"{old.name}, hardened", provenance=provenance)
    per_epoch = len(train_set.labels) / BATCH
    steps = math.ceil(max(per_epoch, _FEWEST_STEPS) if epochs is None else epochs * per_epoch)
    job = {"attack": str(attack), "steps": steps, "seed": seed, **old.settings, "device": None}
    job |= {"weights digest": backend.weights_digest(), "images digest": train_set.digest}
    unseen = replace(open_data(test_set.images), labels=test_set.labels, has_model_indices=True)
    audits: dict[str, Any] = {"images": unseen, "attacks": attack, "limit": limit}
    audits |= {"seed": seed, "allow_chance": True, "progress": progress}
    folder = weights.with_name(f"{weights.stem}-audits")
    checkpoint = Checkpoint(weights, job, Hardener(new, attack, train_set, steps, seed))
    if not checkpoint.done and (folder / "after").exists():
        raise InputError(f"{folder} is from an earlier hardening: move it, or choose another --out")
    before = audit(old.for_inputs, out=_folder_for(folder / "before", attack, limit), **audits)
    opening = f"Hardening against {attack.threat_model}, in {steps:,} steps."
    try:
        checkpoint.take_steps(ProgressDisplay(steps, progress, checkpoint.done), opening)
    except RuntimeError as error:
        raise ModelError(f"it cannot be trained ({one_line(error)})") from error

    after = audit(new.for_inputs, out=folder / "after", **audits)
    first, second = accuracy_of(old, test_set), accuracy_of(new, test_set)
    comparison = compare(before, after)
    after.report()
    save_weights(
        weights, backend.module.state_dict(), like=old.provenance.load_arguments().get("weights")
    )
    checkpoint.path.unlink()
    return Hardened(new, weights, (first, second), before, after, comparison)


def _folder_for(first: Path, attack: Attack, limit: int) -> Path:
    """A hardening that was stopped may have left the audit of another attack there."""
    folders = (
        first if n == 1 else first.with_name(f"{first.name}-{n}") for n in itertools.count(1)
    )

    def is_for_this_job(folder: Path) -> bool:
        run = open_run(folder).store
        attacks = {record.text for record in run.attacks}
        return attacks <= {str(attack)} and run.info.arguments.get("limit") == limit

    return next(folder for folder in folders if not holds_run(folder) or is_for_this_job(folder))


def _require_fit(model: Model, attack: Attack, epochs: float | None) -> None:
    if not isinstance(model.backend, TorchBackend) or not list(model.backend.module.parameters()):
        raise InputError(f"hardening needs a PyTorch module with weights, unlike {model.name}")
    if model.defence is not None:
        raise InputError("hardening takes the bare model: drop its defence")
    if attack.file:
        raise InputError(f"hardening trains at the model's input: drop the file option of {attack}")
    if attack.threat_model.limit is None:
        raise InputError(f"hardening needs a budget, as pixel:pixels=3 or pgd has, unlike {attack}")
    if epochs is not None and not (isinstance(epochs, int | float) and 0 < epochs <= 1000):
        raise InputError(f"epochs must lie above 0 and up to 1,000, not {epochs!r}")


def _beside(model: Model) -> Path:
    """Weights that came with a package or a hub have no place of the user's."""
    if old := model.provenance.weights:
        return Path(old).expanduser().with_name(f"{Path(old).stem}-hardened.safetensors")
    return Path(f"{slug(Path(model.name).name) or 'model'}-hardened.safetensors")
