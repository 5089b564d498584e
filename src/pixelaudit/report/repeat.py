"""The command that repeats a run, or the Python call if its model or data was in memory."""

import shlex
from typing import Any

from pixelaudit.store import RunReader

_MOST_NAMES = 20


def repeating(run: RunReader) -> str:
    info, attacks = run.info, [attack.text for attack in run.attacks]
    choices = {name: info.identity.get(name, "auto") for name in ("evaluator", "precision")}
    options = {"seed": info.seed, **{k: v for k, v in choices.items() if v != "auto"}}
    options |= {name: info.arguments.get(name) for name in ("limit", "allow_chance")}
    options = {name: value for name, value in options.items() if _is_given(value)}
    if not info.model_source or not info.arguments.get("data"):
        given = "".join(f", {name}={value!r}" for name, value in options.items())
        labels = ", labels" * (info.labels == "given")
        return f"pa.audit(model, images{labels}, attacks={attacks!r}{given})"

    # Paths stay as they were typed: the stored ones would name the user's own folders.
    model = info.model.partition(" behind ")[0]
    options = {"labels": info.arguments["labels"], **_model_options(run), **options}
    words = ["pixelaudit", "run", model, info.arguments["data"]]
    words += [word for attack in attacks for word in ("-a", attack)]
    words += [w for name in info.model_settings.get("defences", []) for w in ("--defence", name)]
    for name, value in options.items():
        if _is_given(value):
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            words += [f"--{name.replace('_', '-')}", *[text] * (value is not True)]
    return shlex.join(words)


def _model_options(run: RunReader) -> dict[str, Any]:
    options = dict(run.info.model_source)
    options["trust"] = options.pop("source").endswith(".pt2")
    options["weights"] = run.info.model_settings.get("weights")
    options["size"] = "x".join(map(str, options.get("size") or ())) or None
    names = options.get("classes") or []
    if len(names) > _MOST_NAMES or any("," in name for name in names):
        options["classes"] = "YOUR-CLASSES.txt"
    return options


def _is_given(value: Any) -> bool:
    return value is not None and value is not False
