"""What a run's store says about its job."""

import sys
from datetime import UTC, datetime
from typing import Any

from pixelaudit import __version__
from pixelaudit.attacks.base import Attack
from pixelaudit.engine.check import OVERRIDDEN
from pixelaudit.engine.plan import Plan
from pixelaudit.engine.prepare import Setup
from pixelaudit.models.rules import MULTI_LABEL
from pixelaudit.store import AttackRecord, RunInfo, RunReader

_PART = "Part of this run"
_LIBRARIES = ("numpy", "torch", "timm", "transformers", "keras", "onnxruntime")


def attack_record(attack: Attack, plan: Plan) -> AttackRecord:
    first = next(stage for stage in attack.stages(plan.model) if stage.when == "always")
    return AttackRecord(
        text=str(attack),
        threat_model=attack.threat_model,
        criterion={"target": None if attack.target is None else str(attack.target)}
        | ({"confidence": attack.required_confidence} if attack.required_confidence else {}),
        access=first.attack.access,
        queries=plan.caps[str(attack)],
        evaluator=plan.evaluator if attack.edits_one_pixel and not attack.file else "dense",
    )


def run_info(setup: Setup, plan: Plan, options: dict[str, Any], **given: Any) -> RunInfo:
    loaded = (name for name in _LIBRARIES if name in sys.modules)
    provenance = setup.model.provenance
    return RunInfo(
        model=setup.model.name,
        model_settings=provenance.settings(),
        model_source=provenance.load_arguments(),
        size=list(setup.first.shape),
        classes=setup.classes.count,
        class_names=list(setup.classes.names),
        output=MULTI_LABEL if setup.model.rule.is_multi_label else str(setup.model.output),
        data=setup.dataset.source,
        labels="given" if setup.dataset.has_labels else "predicted",
        evaluator=plan.evaluator,
        evaluator_reason=plan.reason,
        precision=plan.precision,
        notes=[*setup.notes, *plan.notes],
        versions={"pixelaudit": __version__} | {n: str(sys.modules[n].__version__) for n in loaded},
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        arguments={**setup.dataset.paths, "model": provenance.command_options(), **options},
        geometry=setup.model.framing.in_words() if setup.is_resized else "",
        **given,
    )


def carried_on(run: RunReader, now: RunInfo, attacks: int, was_checked: bool) -> dict[str, Any]:
    """The info of a run that goes on. Its figures rest on both commands, so both count."""
    then = run.info
    history = [note for note in then.notes if note.startswith(_PART)]
    if (version := then.versions["pixelaudit"]) != __version__:
        history.append(f"{_PART} was made with pixelaudit {version}.")
    has_grown = now.images > then.images or attacks > len(run.attacks)
    if has_grown and any(path.name != "faults.json" for path in run.folder.glob("*.json")):
        history.append(
            f"{_PART} was added at {now.started}. Tables of transfer, pixels, defences and "
            "comparisons that were made before then leave it out."
        )
    history += [note for note in then.notes if note.startswith(OVERRIDDEN) and not was_checked]
    # A model or data that is given in memory this time is still where the run says it is.
    model = now.arguments["model"] or then.arguments.get("model") or {}
    if model and not model.get("classes"):
        model = model | {"classes": then.arguments.get("model", {}).get("classes")}
    return vars(now) | {
        "model_source": now.model_source or then.model_source,
        "arguments": then.arguments | now.arguments | {"model": model},
        "started": then.started,
        "spent": then.spent,
        "precision": then.precision if now.precision == "float32" else now.precision,
        "notes": [*now.notes, *dict.fromkeys(history)],
    }
