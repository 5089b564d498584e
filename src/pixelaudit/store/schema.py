"""The format of a run folder. A change to its tables needs a new version and a migration."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pixelaudit.core.threat import Norm, ThreatModel, threat_model
from pixelaudit.core.upload import Upload

FORMAT_VERSION = 4

PHOTOS = "photos"  # the folder of the full-size clean images behind file examples

Access = Literal["gradients", "scores", "labels"]

# `threat_model`, `criterion` and `details` are JSON objects, and `status` is any text, so new keys
# and statuses need no new version.
ATTACKS_TABLE = """
CREATE TABLE attacks (
    id INTEGER PRIMARY KEY,
    text TEXT NOT NULL UNIQUE,
    threat_model TEXT NOT NULL,
    criterion TEXT NOT NULL,
    access TEXT NOT NULL,
    queries INTEGER NOT NULL,
    evaluator TEXT NOT NULL
);
"""
DETAILS = "details TEXT NOT NULL DEFAULT '{}'"
TABLES = f"""
CREATE TABLE info (key TEXT PRIMARY KEY, json TEXT NOT NULL);
{ATTACKS_TABLE}
CREATE TABLE samples (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    label INTEGER,
    prediction INTEGER,
    confidence REAL,
    digest TEXT,
    {DETAILS}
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
    {DETAILS},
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
    {DETAILS},
    PRIMARY KEY (attack, sample, rank),
    FOREIGN KEY (attack, sample) REFERENCES outcomes
);
"""


@dataclass(frozen=True)
class AttackRecord:
    text: str
    threat_model: ThreatModel
    criterion: Mapping[str, Any]  # what counts as success
    access: Access
    queries: int  # the cap for each image and target
    evaluator: str

    @property
    def norm(self) -> Norm:
        return self.threat_model.norm

    @property
    def upload(self) -> Upload | None:
        return self.threat_model.upload

    @property
    def target(self) -> str | None:
        return self.criterion.get("target")

    @property
    def confidence(self) -> float:
        """By how many logits its examples had to be wrong."""
        return float(self.criterion.get("confidence", 0))

    @property
    def counts_gradients(self) -> bool:
        """Its cap is on gradient passes, and not on queries."""
        return self.access == "gradients" and self.norm != "pixels"

    def as_row(self) -> tuple[Any, ...]:
        file = {"file": vars(self.upload)} if self.upload else {}
        threat = json.dumps({"norm": self.norm, "limit": self.threat_model.limit, **file})
        criterion = json.dumps(dict(self.criterion))
        return self.text, threat, criterion, self.access, self.queries, self.evaluator

    @classmethod
    def from_row(cls, text: str, threat: str, criterion: str, *rest: Any) -> "AttackRecord":
        stored = json.loads(threat)
        upload = Upload(**stored.pop("file")) if "file" in stored else None
        return cls(text, threat_model(**stored, upload=upload), json.loads(criterion), *rest)


class ExampleRecord(NamedTuple):
    """An example without its pictures, which `RunReader.picture` reads."""

    sample: int
    label: int
    digest: str  # of the clean image
    prediction: int
    confidence: float
    path: str
    clean_path: str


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
    geometry: str = ""  # how its images were resized, in words, if they were
    judge: str | None = None  # the name of the user's function that had the last word on files

    @property
    def is_partial(self) -> bool:
        """The run is under way, or was stopped."""
        return self.seconds is None

    @property
    def is_multi_label(self) -> bool:
        return self.output == "multi-label"

    def class_name(self, index: int) -> str:
        if self.is_multi_label and index == self.classes:  # see `Rule`
            return "its own labels"
        return self.class_names[index] if self.class_names else str(index)
