"""Find out how easily an image classifier is fooled, and get the proof."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from pixelaudit import attacks, defences
    from pixelaudit.api.audit import audit
    from pixelaudit.api.compare import Comparison, compare
    from pixelaudit.api.defend import Protection, defend
    from pixelaudit.api.defended import defended
    from pixelaudit.api.harden import harden
    from pixelaudit.api.inspection import Inspection, inspect, inspect_run
    from pixelaudit.api.pixel_map import PixelMap, pixel_map
    from pixelaudit.api.result import Result, open_run
    from pixelaudit.api.train import train
    from pixelaudit.api.transfer import Transfer, transfer
    from pixelaudit.core.errors import InputError, ModelError
    from pixelaudit.core.outcome import Example, Outcome, Status
    from pixelaudit.models import Model, load_model
    from pixelaudit.papers.forensics import reproduce_pixel_forensics
    from pixelaudit.papers.one_pixel import reproduce_one_pixel

# Imported on first use, so that `--help` waits for none of them.
_HOMES = {
    "audit": "api.audit",
    "Comparison": "api.compare",
    "compare": "api.compare",
    "PixelMap": "api.pixel_map",
    "pixel_map": "api.pixel_map",
    "Result": "api.result",
    "open_run": "api.result",
    "Transfer": "api.transfer",
    "transfer": "api.transfer",
    "defended": "api.defended",
    "Protection": "api.defend",
    "defend": "api.defend",
    "Inspection": "api.inspection",
    "inspect": "api.inspection",
    "inspect_run": "api.inspection",
    "InputError": "core.errors",
    "ModelError": "core.errors",
    "Example": "core.outcome",
    "Outcome": "core.outcome",
    "Status": "core.outcome",
    "harden": "api.harden",
    "reproduce_one_pixel": "papers.one_pixel",
    "reproduce_pixel_forensics": "papers.forensics",
    "train": "api.train",
    "Model": "models",
    "load_model": "models",
}
__all__ = [
    "Comparison",
    "Example",
    "InputError",
    "Inspection",
    "Model",
    "ModelError",
    "Outcome",
    "PixelMap",
    "Protection",
    "Result",
    "Status",
    "Transfer",
    "attacks",
    "audit",
    "compare",
    "defences",
    "defend",
    "defended",
    "harden",
    "inspect",
    "inspect_run",
    "load_model",
    "open_run",
    "pixel_map",
    "reproduce_one_pixel",
    "reproduce_pixel_forensics",
    "train",
    "transfer",
]


def __getattr__(name: str) -> Any:
    if name in ("attacks", "defences"):
        return import_module(f"pixelaudit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'pixelaudit' has no attribute {name!r}")
    return getattr(import_module(f"pixelaudit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
