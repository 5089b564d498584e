"""The format of a run folder. Any change to it needs a new version and a migration."""

from dataclasses import dataclass, field
from typing import Any

from pixelaudit.core.threat import Norm, ThreatModel, threat_model

FORMAT_VERSION = 3
DATABASE = "run.sqlite"

TABLES = """
CREATE TABLE info (key TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE attacks (
    id INTEGER PRIMARY KEY,
    text TEXT NOT NULL UNIQUE,
    pixels INTEGER,
    target TEXT,
    queries INTEGER NOT NULL,
    evaluator TEXT NOT NULL,
    norm TEXT NOT NULL,
    eps REAL,
    uses_gradients INTEGER NOT NULL
);
CREATE TABLE samples (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    label INTEGER,
    prediction INTEGER,
    confidence REAL,
    digest TEXT
);
CREATE TABLE pictures (sample INTEGER PRIMARY KEY, path TEXT NOT NULL);
CREATE TABLE outcomes (
    attack INTEGER NOT NULL REFERENCES attacks,
    sample INTEGER NOT NULL REFERENCES samples,
    status TEXT NOT NULL,
    queries INTEGER NOT NULL,
    gradients INTEGER NOT NULL,
    target INTEGER,
    margin REAL,
    reason TEXT NOT NULL,
    history TEXT NOT NULL,
    PRIMARY KEY (attack, sample)
);
CREATE TABLE examples (
    attack INTEGER NOT NULL,
    sample INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    prediction INTEGER NOT NULL,
    confidence REAL NOT NULL,
    pixels INTEGER NOT NULL,
    path TEXT NOT NULL,
    clean_path TEXT NOT NULL,
    linf REAL NOT NULL,
    l2 REAL NOT NULL,
    PRIMARY KEY (attack, sample, rank),
    FOREIGN KEY (attack, sample) REFERENCES outcomes
);
"""


@dataclass(frozen=True)
class AttackRecord:
    text: str
    pixels: int | None  # None for a faint attack, or one that looks for the fewest
    target: str | None
    queries: int  # the cap for each image and target
    evaluator: str
    norm: Norm
    eps: float | None  # None for a pixel attack, or one that looks for the smallest
    uses_gradients: bool

    @property
    def counts_gradients(self) -> bool:
        """Its cap is on gradient passes, and not on queries."""
        return self.uses_gradients and self.norm != "pixels"

    @property
    def threat_model(self) -> ThreatModel:
        return threat_model(self.norm, self.pixels if self.norm == "pixels" else self.eps)


@dataclass(frozen=True)
class RunInfo:
    model: str
    model_settings: dict[str, Any]
    size: list[int]  # height, width, channels
    classes: int
    class_names: list[str]
    output: str
    data: str
    images: int  # how many the run set out to audit
    labels: str  # "given" or "predicted"
    seed: int
    evaluator: str
    evaluator_reason: str
    precision: str
    notes: list[str]
    versions: dict[str, str]
    started: str
    seconds: float | None = None  # None until the run has finished
    # The arguments of `load_model` that give the model again, if it came from a name or a file.
    model_source: dict[str, Any] = field(default_factory=dict)
    spent: float = 0  # seconds so far, over all the commands that worked on it
    identity: dict[str, Any] = field(default_factory=dict)  # what a resume must match
    # What repeats the run: its model, data and labels as they were typed, and some options.
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def is_partial(self) -> bool:
        """The run is under way, or was stopped."""
        return self.seconds is None

    def class_name(self, index: int) -> str:
        return self.class_names[index] if self.class_names else str(index)
