"""Counts and selections over a whole run. SQLite makes them, so that large runs stay quick."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pixelaudit.core.outcome import Status, StopReason
from pixelaudit.core.threat import Norm, ThreatModel
from pixelaudit.core.upload import Upload
from pixelaudit.store.reader import RunReader
from pixelaudit.store.schema import AttackRecord

if TYPE_CHECKING:
    import pandas as pd

# A status that this version does not know is no evidence of robustness.
_IS_DECIDED = "status IN ('fooled', 'not_found', 'certified', 'already_wrong', 'skipped')"
# Each column's source, and its type. Pandas' own types keep whole numbers whole beside gaps.
_COLUMNS = {
    "attack": ("a.text", "string"),
    "index": ("s.id", "int64"),
    "name": ("s.name", "string"),
    "label": ("s.label", "Int64"),
    "clean_prediction": ("s.prediction", "Int64"),
    "clean_confidence": ("s.confidence", "float64"),
    "status": ("o.status", "string"),
    "target": ("o.target", "Int64"),
    "prediction": ("e.prediction", "Int64"),
    "confidence": ("e.confidence", "float64"),
    "pixels": ("e.pixels", "Int64"),
    "linf": ("e.linf", "float64"),
    "l2": ("e.l2", "float64"),
    "queries": ("o.queries", "int64"),
    "gradients": ("o.gradients", "int64"),
    "margin": ("o.margin", "float64"),
    "reason": ("o.reason", "string"),
    "path": ("e.path", "string"),
    "file": ("json_extract(a.threat_model, '$.file.format')", "string"),
    "reached": (
        "(SELECT json_group_array(prediction) FROM examples WHERE (attack, sample) = (a.id, s.id))",
        "object",
    ),
}


def outcome_frame(run: RunReader) -> "pd.DataFrame":
    import pandas as pd

    rows = run.rows(
        f"SELECT {', '.join(source for source, _ in _COLUMNS.values())} FROM outcomes o"
        " JOIN samples s ON s.id = o.sample JOIN attacks a ON a.id = o.attack"
        " LEFT JOIN examples e ON (e.attack, e.sample, e.rank) = (o.attack, o.sample, 0)"
        " ORDER BY o.attack, o.sample"
    )
    frame = pd.DataFrame(list(rows), columns=list(_COLUMNS))
    frame["reached"] = [tuple(sorted(json.loads(text))) for text in frame["reached"]]
    dtypes = {name: dtype for name, (_, dtype) in _COLUMNS.items()}
    if run.info.is_multi_label:
        samples = labels_of(run)
        true = frame["index"].map({sample: tuple(labels) for sample, labels, _ in samples})
        found = frame["index"].map({sample: tuple(labels or ()) for sample, _, labels in samples})
        return frame.astype(dtypes).assign(label=true, clean_prediction=found)
    if run.info.output == "labels":  # what is stored only stands in for the scores that it lacks
        frame[["clean_confidence", "confidence", "margin"]] = math.nan
    return frame.astype(dtypes)


def clean_counts(run: RunReader) -> tuple[int, int, int]:
    """The images that are finished, those that the model answered, and those that it got right."""
    [(images, answered, right)] = run.rows(
        "SELECT count(*), count(prediction), total(prediction = label) FROM samples"
    )
    return images, answered, int(right)


def control_counts(run: RunReader, upload: Upload) -> tuple[int, int]:
    """The photos that are right, also once they are saved again; and all that were answered."""
    [(right, answered)] = run.rows(f"""
    SELECT total(is_right), count(*) FROM (
        SELECT min(status != 'already_wrong') AS is_right FROM outcomes
        WHERE {_on(run, upload)} AND status != 'error' GROUP BY sample
    )""")
    return int(right), answered


def samples_with(run: RunReader, status: Status) -> list[int]:
    query = "SELECT DISTINCT sample FROM outcomes WHERE status = ?"
    return [sample for (sample,) in run.rows(query, status.value)]


def certified_samples(run: RunReader, attack: AttackRecord) -> set[int]:
    query = f"SELECT sample FROM outcomes WHERE {_of(run, [attack])} AND status = 'certified'"
    return {sample for (sample,) in run.rows(query)}


def count_examples(run: RunReader) -> int:
    return int(next(run.rows("SELECT count(*) FROM examples"))[0])


def tally(
    run: RunReader, attack: AttackRecord, by: Literal["status", "reason", "prediction"]
) -> dict[Any, int]:
    """Of its outcomes, or by prediction of its examples."""
    table = "examples" if by == "prediction" else "outcomes"
    return dict(
        run.rows(f"SELECT {by}, count(*) FROM {table} WHERE {_of(run, [attack])} GROUP BY 1")
    )


def mean_costs(run: RunReader, attack: AttackRecord) -> tuple[float, float]:
    """Queries and gradient passes, over the images attacked."""
    [(queries, gradients)] = run.rows(
        "SELECT avg(queries), avg(gradients) FROM outcomes"
        f" WHERE {_of(run, [attack])} AND (status IN ('fooled', 'not_found')"
        " OR (status = 'certified' AND queries))"
    )
    return queries or 0.0, gradients or 0.0


def costs_of_success(run: RunReader, attack: AttackRecord) -> list[int]:
    """Each fooled image's queries and gradient passes together, in rising order."""
    query = f"SELECT queries + gradients FROM outcomes WHERE {_of(run, [attack])}"
    return [cost for (cost,) in run.rows(f"{query} AND status = 'fooled' ORDER BY 1")]


def example_norms(run: RunReader, attack: AttackRecord, norm: Norm) -> list[float]:
    """Of each fooled image's first example. A run in format 1 that lost its pictures lacks some."""
    query = f"SELECT {norm} FROM examples WHERE {_of(run, [attack])} AND rank = 0"
    return [size for (size,) in run.rows(query) if size is not None]


def largest_example(run: RunReader, norm: Norm, upload: Upload | None) -> float:
    """Among those of the attacks in that norm."""
    own = _in_norm(run, norm, upload)
    [(largest,)] = run.rows(f"SELECT max({norm}) FROM examples WHERE {own}")
    return largest or 0


def target_class(run: RunReader, attack: AttackRecord) -> int | None:
    """That of an attack with one target, once it has an outcome."""
    query = f"SELECT target FROM outcomes WHERE {_of(run, [attack])} AND target IS NOT NULL LIMIT 1"
    return next((target for (target,) in run.rows(query)), None)


def fooled_samples(
    run: RunReader, attacks: Iterable[AttackRecord], within: ThreatModel
) -> set[int]:
    query = f"SELECT sample FROM examples WHERE {_of(run, attacks)} AND {_within(run, within)}"
    return {sample for (sample,) in run.rows(query, within.limit or math.inf)}


def smallest_examples(
    run: RunReader, attacks: Sequence[AttackRecord], target: int | str | None
) -> list[tuple[int, float, float]]:
    """Each image, with its smallest example in the attacks' norm and the largest limit searched.

    It is 0 for an image that is wrong when clean, or when only saved again, and infinite without an
    example. Only images that have had all of the attacks are here: in a partial run, the fooled
    ones finish first.
    """
    own = _of(run, attacks)
    on_target = f"(sample, prediction) IN (SELECT sample, target FROM outcomes WHERE {own})"
    counts = "1" if target is None else on_target
    # Only these attacks saw to it that their examples are so confident.
    counts = f"{counts} AND {own}" if attacks[0].confidence else counts
    is_wrong = "is_wrong OR s.prediction != s.label" if target is None else "is_wrong"
    limits = [attack.threat_model.limit or math.inf for attack in attacks]
    # A success within one budget says nothing of a smaller one.
    fixed = _of(run, (attack for attack in attacks if attack.threat_model.limit))
    query = f"""
    SELECT s.id, CASE WHEN {is_wrong} THEN 0 ELSE coalesce(smallest, 9e999) END, reach
    FROM samples s JOIN (
        SELECT sample, max(status = 'already_wrong') AS is_wrong,
            max(CASE WHEN NOT {_IS_DECIDED} OR (status = 'fooled' AND {fixed}) THEN 0
            {" ".join(f"WHEN {_of(run, [attack])} THEN ?" for attack in attacks)} END) AS reach
        FROM outcomes WHERE {own} GROUP BY sample HAVING count(*) = {len(attacks)}
            AND NOT max(status = 'skipped')
    ) o ON o.sample = s.id LEFT JOIN (
        SELECT sample, min({attacks[0].norm}) AS smallest FROM examples
        WHERE {_on(run, attacks[0].upload)} AND {counts} GROUP BY 1
    ) e ON e.sample = s.id WHERE s.label IS NOT ?
    """
    return list(run.rows(query, *limits, target if isinstance(target, int) else -1))


def labels_of(run: RunReader) -> list[tuple[int, list[int], list[int] | None]]:
    """Each labelled image, with its true classes and those found: None if it had no answer."""
    rows = run.rows("SELECT id, label, prediction, details FROM samples")
    if not run.info.is_multi_label:
        return [
            (sample, [label], None if answer is None else [answer])
            for sample, label, answer, _ in rows
            if label is not None
        ]
    parsed = ((sample, json.loads(details)) for sample, _, _, details in rows)
    return [(sample, own["labels"], own.get("found")) for sample, own in parsed if "labels" in own]


def labels_tried(run: RunReader, within: ThreatModel) -> list[set[tuple[int, int]]]:
    """Images and labels: those at which a search aimed in vain, and those that one turned."""
    aimed = [a for a in run.attacks if a.threat_model == within and a.target and not a.confidence]
    held = set(
        run.rows(f"""
        SELECT sample, target FROM outcomes
        WHERE {_of(run, aimed)} AND status = 'not_found' AND target IS NOT NULL
        UNION SELECT sample, value FROM outcomes, json_each(details, '$.held')
        WHERE {_of(run, aimed)}""")
    )
    query = f"SELECT sample, prediction FROM examples WHERE {_within(run, within)}"
    turned = set(run.rows(query, within.limit))
    return [held - turned, turned]


def fooled_by_class(run: RunReader, within: ThreatModel) -> list[tuple[int, int, int]]:
    """Each class, with how many of its right images were fooled, and how many were searched."""
    query = f"""
    SELECT label, sum(id IN (SELECT sample FROM examples WHERE {_within(run, within)})), count(*)
    FROM samples WHERE prediction = label AND id IN (
        SELECT sample FROM outcomes WHERE {_in_norm(run, within.norm, within.upload)}
            AND {_IS_DECIDED} AND status != 'already_wrong'
    ) GROUP BY label
    """
    return list(run.rows(query, within.limit))


def class_pairs(run: RunReader, within: ThreatModel) -> Counter[tuple[int, int]]:
    """How many images of each class were taken for each other."""
    query = f"""
    SELECT label, e.prediction, count(DISTINCT sample) FROM examples e JOIN samples ON id = sample
    WHERE {_within(run, within)} GROUP BY 1, 2
    """
    return Counter({(label, other): n for label, other, n in run.rows(query, within.limit)})


def sparsest_examples(run: RunReader) -> list[tuple[str, str, int]]:
    """For each image that a pixel attack fooled: both paths, and the fewest pixels that did it."""
    query = f"SELECT clean_path, path, min(pixels) FROM examples WHERE {_in_norm(run, 'pixels')}"
    return list(run.rows(f"{query} GROUP BY sample"))


def examples_in_turns(
    run: RunReader, attacks: Iterable[AttackRecord], limit: int
) -> list[tuple[str, int, int]]:
    """Attack, image and rank. Attacks take turns, and classes within each; none comes twice."""
    query = f"""
    SELECT text, sample, rank FROM (
        SELECT *, row_number() OVER (PARTITION BY attack ORDER BY in_class, label) AS turn FROM (
            SELECT attack, sample, rank, label,
                row_number() OVER (PARTITION BY attack, label ORDER BY rank, sample) AS in_class
            FROM examples JOIN outcomes USING (attack, sample) JOIN samples s ON s.id = sample
            WHERE {_of(run, attacks)} AND reason NOT IN (?2, ?3)
        ) WHERE in_class <= ?1
    ) JOIN attacks a ON a.id = attack ORDER BY turn, attack LIMIT ?1
    """
    borrowed = StopReason.SMALLER_BUDGET.value, StopReason.LARGER_BUDGET.value
    return list(run.rows(query, limit, *borrowed))


class Standing(NamedTuple):
    """An outcome that a later round could improve on, or has had."""

    sample: int
    digest: str
    label: int
    attack: str
    is_open: bool
    details: dict[str, Any]


def standing(run: RunReader, attacks: Sequence[AttackRecord]) -> list[Standing]:
    """A search for the fewest pixels is open until it is down to one."""
    fewest = _of(run, (attack for attack in attacks if attack.threat_model.limit is None))
    query = f"""
    SELECT sample, digest, label, text, status IN ('not_found', 'inconclusive')
        OR ({fewest} AND coalesce(pixels, 0) > 1) AS is_open, o.details
    FROM outcomes o JOIN samples s ON s.id = sample JOIN attacks a ON a.id = attack
        LEFT JOIN (SELECT attack, sample, max(pixels) AS pixels FROM examples GROUP BY 1, 2)
        USING (attack, sample)
    WHERE {_of(run, attacks)} AND (is_open OR json_extract(o.details, '$.round'))
    """
    return [Standing._make([*row, json.loads(details)]) for *row, details in run.rows(query)]


class Win(NamedTuple):
    """An image's sparsest example."""

    digest: str
    prediction: int
    confidence: float
    round: int
    pixels: list[tuple[int, ...]]  # row, column and colour


def wins(run: RunReader, attacks: Iterable[AttackRecord], before_round: float) -> list[Win]:
    query = f"""
    SELECT * FROM (
        SELECT digest, e.prediction, e.confidence,
            coalesce(json_extract(o.details, '$.round'), 0) AS round,
            json_extract(e.details, '$.pixels') AS changes,
            row_number() OVER (PARTITION BY sample ORDER BY pixels, text, rank) AS place
        FROM examples e JOIN outcomes o USING (attack, sample)
            JOIN samples s ON s.id = sample JOIN attacks a ON a.id = attack
        WHERE {_of(run, attacks)} AND changes IS NOT NULL AND round < ?
    ) WHERE place = 1 ORDER BY digest
    """
    rows = run.rows(query, before_round)
    return [Win._make([*row, list(map(tuple, json.loads(pixels)))]) for *row, pixels, _ in rows]


def stages_that_won(run: RunReader, attacks: Iterable[AttackRecord], stages: Sequence[str]) -> int:
    """How many images one of these stages was the first to fool, within some budget."""
    query = f"""
    SELECT count(DISTINCT sample) FROM outcomes WHERE {_of(run, attacks)}
        AND json_extract(details, '$.stage') IN ({", ".join("?" * len(stages))})
    """
    return int(next(run.rows(query, *stages))[0])


def _of(run: RunReader, attacks: Iterable[AttackRecord]) -> str:
    """The condition for their rows. A run numbers its attacks from 1."""
    return f"attack IN ({', '.join(str(run.attacks.index(attack) + 1) for attack in attacks)})"


def _on(run: RunReader, upload: Upload | None) -> str:
    """Examples at the model's input, and in each kind of file, say nothing of one another."""
    return _of(run, (attack for attack in run.attacks if attack.upload == upload))


def _in_norm(run: RunReader, norm: Norm, upload: Upload | None = None) -> str:
    return _of(run, (a for a in run.attacks if (a.norm, a.upload) == (norm, upload)))


def _within(run: RunReader, threat: ThreatModel) -> str:
    """It takes the limit as a parameter."""
    return f"{_on(run, threat.upload)} AND {threat.norm} <= ?"
