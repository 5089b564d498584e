"""Says how a job differs from the one that it would go on with."""

import json
from collections.abc import Mapping
from typing import Any


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Values are compared as JSON would store them. A digest's own digits would say nothing."""
    before, now = json.loads(json.dumps([before, now]))
    return [
        f"other {name.removesuffix(' digest')}"
        if name.endswith(" digest")
        else f"{name} {before.get(name)!s:.80} (now {now.get(name)!s:.80})"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
