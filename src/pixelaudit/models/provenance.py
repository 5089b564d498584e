"""How a model was loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pixelaudit.models.preprocessing import Preprocessing
from pixelaudit.models.sources import HUBS, URLS


@dataclass(frozen=True)
class Provenance:
    """A run stores three views of it: `settings`, `load_arguments` and `command_options`."""

    # What is in effect, whether the user, an adapter or the user's factory chose it.
    preprocessing: Preprocessing | None = None
    layout: str | None = None
    dtype: str | None = None  # of the input, for a model outside PyTorch
    device: str | None = None
    weights: str | None = None
    defences: tuple[str, ...] = ()
    output_name: str | None = None  # if it has several outputs
    rule: Mapping[str, Any] = field(default_factory=dict)  # its threshold and top_k
    # What gives it again. A model that was handed over in memory has no source.
    source: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # as the command takes them
    directory: str = ""  # from which relative paths were read

    @property
    def is_served(self) -> bool:
        return (self.source or "").startswith(tuple(URLS))

    def behind(self, *defences: str) -> "Provenance":
        options = {**self.options, "defence": [*defences, *self.options.get("defence", ())]}
        return replace(self, defences=(*defences, *self.defences), options=options)

    def with_weights(self, path: Path) -> "Provenance":
        is_same_directory = self.directory == str(Path.cwd())
        weights = str(path if is_same_directory else path.resolve())
        return replace(self, options={**self.options, "weights": weights})

    def settings(self) -> dict[str, Any]:
        """Their order is part of the fingerprints that `transfer` has stored."""
        settings = {
            **({"layout": self.layout, "dtype": self.dtype} if self.dtype else {}),
            **(self.preprocessing._asdict() if self.preprocessing else {}),
            "layout": self.layout,
            "device": self.device,
            "weights": self.weights,
            "defences": list(self.defences) or None,
            "output_name": self.output_name,
            **self.rule,
        }
        return {name: value for name, value in settings.items() if value is not None}

    def command_options(self) -> dict[str, Any]:
        return {} if self.source is None else {"source": self.source, **self.options}

    def load_arguments(self) -> dict[str, Any]:
        """For `load_model`, from any directory. A run keeps class names and defences elsewhere."""
        if self.source is None:
            return {}
        arguments = self.command_options()
        for name in ("trust", "classes", "defence"):
            arguments.pop(name, None)
        file, _, factory = self.source.rpartition(":")
        if not self.source.startswith((*HUBS, *URLS)):
            is_factory = file.endswith(".py")
            arguments["source"] = (
                f"{self._absolute(file)}:{factory}" if is_factory else self._absolute(self.source)
            )
        if arguments.get("weights"):
            arguments["weights"] = self._absolute(arguments["weights"])
        return arguments

    def _absolute(self, path: str) -> str:
        return str(Path(self.directory, Path(path).expanduser()).resolve())
