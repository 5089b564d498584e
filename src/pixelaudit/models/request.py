"""What an adapter is asked for, and what it hands back."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pixelaudit.core.classes import Classes
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.core.framing import Framing

Layout = Literal["nchw", "nhwc"]


@dataclass(frozen=True)
class Serving:
    """How a served model is called."""

    timeout: float = 30  # seconds for each request
    retries: int = 8
    rate_limit: float | None = None  # requests a second
    max_batch: int = 32

    def __post_init__(self) -> None:
        require_whole("retries", self.retries, least=0)
        require_whole("max batch", self.max_batch)
        if not (self.timeout > 0 and (self.rate_limit is None or self.rate_limit > 0)):
            raise InputError("the time-out and the rate limit must be above zero")


@dataclass(frozen=True)
class Wanted:
    framing: Framing = field(default_factory=Framing)
    layout: Layout | None = None
    weights: str | os.PathLike[str] | None = None
    classes: Sequence[str] | None = None
    trust: bool = False
    serving: Serving = field(default_factory=Serving)


@dataclass(frozen=True)
class Loaded:
    network: Any  # a module, a `Runtime`, a plain callable or a `Model`
    framing: Framing
    preprocessing: Mapping[str, Any] = field(default_factory=dict)  # its own
    classes: Classes | None = None
    layout: Layout | None = None
    has_weights: bool = False  # those that were asked for are in it already
    # What is shown and what is stored in place of the source's text, if that may hold a secret.
    name: str | None = None
    origin: str | None = None
    code_files: Sequence[Path] = ()  # the user's own, that were run to build it


def existing_file(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_file():
        raise InputError(f"{path} does not exist")
    return path
