"""The command that repeats a run, or the Python call if its model or data was in memory."""

import shlex
from typing import Any

from pixelaudit.store import RunReader

_MOST_NAMES = 20


def repeating(run: RunReader) -> str:
    info, attacks = run.info, [attack.text for attack in run.attacks]
    choices = {name: info.arguments.get(name, "auto") for name in ("evaluator", "precision")}
    options = {"seed": info.seed, **{k: v for k, v in choices.items() if v != "auto"}}
    optional = "limit", "bits", "window", "allow_chance", "judge", "only", "targets", "region"
    options |= {name: info.arguments.get(name) for name in (*optional, "first_label")}
    options = {name: value for name, value in options.items() if _is_given(value)}
    options |= {name: int(options[name]) for name in ("bits", "first_label") if name in options}
    if "only" in options:
        options["only"] = list(map(info.class_name, options["only"]))
    if not info.arguments.get("model") or not info.arguments.get("data"):
        given = "".join(f", {name}={value!r}" for name, value in options.items())
        labels = ", labels" if info.labels == "given" else ""
        return f"pa.audit(model, images{labels}, attacks={attacks!r}{given})"

    model = dict(info.arguments["model"])
    words = ["pixelaudit", "run", model.pop("source"), info.arguments["data"]]
    words += [word for attack in attacks for word in ("-a", attack)]
    words += [word for text in model.pop("defence", []) for word in ("--defence", text)]
    model["size"] = "x".join(map(str, model.get("size") or ())) or None
    if isinstance(model.get("resize"), list):
        model["resize"] = "x".join(map(str, model["resize"]))
    names = model["classes"] if isinstance(model.get("classes"), list) else []  # or their number
    if len(names) > _MOST_NAMES or any("," in name for name in names):
        model["classes"] = "YOUR-CLASSES.txt"
    options = {"labels": info.arguments.get("labels"), **model, **options}
    for name, value in options.items():
        if _is_given(value):
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    return shlex.join(words)


def _is_given(value: Any) -> bool:
    return value is not None and value is not False
