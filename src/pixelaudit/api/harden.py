"""`harden`: a sturdier copy of a model, and the audit that shows how much."""

import copy
import itertools
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from pixelaudit.api.audit import audit
from pixelaudit.api.compare import Comparison, compare
from pixelaudit.api.result import Result, open_run
from pixelaudit.api.stepping import take_steps
from pixelaudit.attacks import Attack, parse
from pixelaudit.core.errors import InputError, ModelError, one_line, require_whole
from pixelaudit.core.files import refuse_used_file, slug
from pixelaudit.data import open_data
from pixelaudit.engine.check import checked
from pixelaudit.engine.prepare import prepare
from pixelaudit.metrics.rates import Rate
from pixelaudit.models import Model, as_model
from pixelaudit.models.torch_module import TorchBackend
from pixelaudit.models.weights import require_safetensors, save_weights
from pixelaudit.report.tables import Grid, as_text
from pixelaudit.store.folder import holds_run
from pixelaudit.training.checkpoint import Checkpoint
from pixelaudit.training.hardener import BATCH, Hardener
from pixelaudit.training.material import accuracy_of, read_both, split

_FEWEST_STEPS = 200


@dataclass(frozen=True, repr=False)
class Hardened:
    model: Model
    weights: Path
    accuracy: tuple[Rate, Rate]  # on all the test images, before and after
    before: Result
    after: Result
    comparison: Comparison

    @property
    def success(self) -> list[Rate]:
        """The attack's, before and after."""
        return [result.summary().attacks[0].success for result in (self.before, self.after)]

    def as_dict(self) -> dict[str, Any]:
        sides = zip((self.before, self.after), self.accuracy, self.success, strict=True)
        before, after = (
            {"run": str(run.folder), "clean_accuracy": clean.as_dict(), "success": won.as_dict()}
            for run, clean, won in sides
        )
        figures = {"before": before, "after": after, "comparison": self.comparison.as_dict()}
        return {"weights": str(self.weights), **figures}

    def text(self, width: int = 100) -> str:
        rows = [
            ["Clean accuracy", *map(str, self.accuracy)],
            [f"Fooled by {self.after.store.attacks[0].text}", *map(str, self.success)],
        ]
        table = Grid("On images that hardening did not see", ["", "Before", "After"], rows)
        places = f"Weights: {self.weights}\nAudits: {self.after.folder.parent}"
        return f"{as_text([table], width)}\n\n{self.comparison.text(width)}\n{places}"

    def __repr__(self) -> str:
        return self.text()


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
    """Fine-tune a copy of a PyTorch model against a budget, and audit it before and after.

    `attack` gives the budget, and makes both audits, on `limit` images of `test`; without `test`,
    a tenth of the images is held out. The default is one epoch, and at least 200 steps. The weights
    go to `out`, by default beside the old ones. The same call goes on after a stop.
    """
    attack, old = parse(attack), as_model(model)
    seed, limit = require_whole("seed", seed, least=0), require_whole("limit", limit)
    _require_fit(old, attack, epochs)
    weights = _beside(old) if out is None else Path(out).expanduser()
    require_safetensors(weights)
    refuse_used_file(weights)
    taught, tested = split(images, labels, test, seed, bits=bits, window=window)
    setup = prepare(old, taught.dataset, taught.indices, [attack])
    checked(setup, taught.indices, allow_chance)
    old = setup.model
    lessons, exam = read_both((taught, tested), old.framing, setup.classes)

    backend = copy.deepcopy(old.backend)
    assert isinstance(backend, TorchBackend)
    provenance = old.provenance.with_weights(weights)
    new = replace(old, backend=backend, name=f"{old.name}, hardened", provenance=provenance)
    per_epoch = len(lessons.labels) / BATCH
    steps = math.ceil(max(per_epoch, _FEWEST_STEPS) if epochs is None else epochs * per_epoch)
    job = {"attack": str(attack), "steps": steps, "seed": seed, **old.settings, "device": None}
    job |= {"weights digest": backend.weights_digest(), "images digest": lessons.digest}
    unseen = replace(open_data(exam.images), labels=exam.labels, has_model_indices=True)
    audits = {"images": unseen, "attacks": attack, "limit": limit}
    audits |= {"seed": seed, "allow_chance": True, "progress": progress}
    folder = weights.with_name(f"{weights.stem}-audits")
    checkpoint = Checkpoint(weights, job, Hardener(new, attack, lessons, steps, seed))
    if not checkpoint.done and (folder / "after").exists():
        raise InputError(f"{folder} is from an earlier hardening: move it, or choose another --out")
    before = audit(old, out=_folder_for(folder / "before", attack, limit), **audits)  # type: ignore[arg-type]
    opening = f"Hardening against {attack.threat_model}, in {steps:,} steps."
    try:
        take_steps(checkpoint, steps, progress, opening)
    except RuntimeError as error:
        raise ModelError(f"it cannot be trained ({one_line(error)})") from error

    after = audit(new, out=folder / "after", **audits)  # type: ignore[arg-type]
    first, second = accuracy_of(old, exam), accuracy_of(new, exam)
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
    if attack.threat_model.limit is None:
        raise InputError(f"hardening needs a budget, as pixel:pixels=3 or pgd has, unlike {attack}")
    if epochs is not None and not (isinstance(epochs, int | float) and 0 < epochs <= 1000):
        raise InputError(f"epochs must lie above 0 and up to 1,000, not {epochs!r}")


def _beside(model: Model) -> Path:
    """Weights that came with a package or a hub have no place of the user's."""
    if old := model.provenance.weights:
        return Path(old).expanduser().with_name(f"{Path(old).stem}-hardened.safetensors")
    return Path(f"{slug(Path(model.name).name) or 'model'}-hardened.safetensors")
