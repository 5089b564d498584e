"""The figures that answer the user's question."""

from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from pixelaudit.core.outcome import LESS_CONFIDENT, NO_GRADIENT, NO_RESPONSE, OWN_TARGET, Status
from pixelaudit.core.threat import Norm, ThreatModel
from pixelaudit.metrics.accuracy import accuracy_curves, target_name
from pixelaudit.metrics.masking import masking_findings
from pixelaudit.metrics.rates import Rate
from pixelaudit.store import AttackRecord, RunInfo, RunReader

_REASON_NOTES = {
    OWN_TARGET: "skipped {} of the images: their true class is the target.",
    "gave up": "left {} of the images early, as far from fooled; give_up=false goes on.",
    NO_RESPONSE: "never saw the scores of {} of the images move, so it searched blindly.",
    LESS_CONFIDENT: "fooled {} of the images with less than the confidence asked for.",
    NO_GRADIENT: "met a zero or NaN gradient on {} of the images. They are errors, not robust; "
    "if the model's probabilities saturate, have it return logits.",
    "budget": "ran out of queries on {} of the images, so fewer pixels may do.",
}


@dataclass(frozen=True)
class AttackSummary:
    attack: AttackRecord
    statuses: dict[str, int]
    mean_queries: float  # over the images attacked, as is the next
    mean_gradients: float
    median_pixels: float | None  # over the images fooled, as are the next two
    median_linf: float | None
    median_l2: float | None
    examples_by_class: dict[int, int]  # how many images were turned into each class
    reasons: dict[str, int]  # why the searches ended

    @property
    def success(self) -> Rate:
        """Of the images attacked: not those already wrong, skipped or unreadable."""
        fooled = self.statuses[Status.FOOLED]
        return Rate(fooled, fooled + self.statuses[Status.NOT_FOUND])

    def as_dict(self) -> dict[str, Any]:
        return {
            "attack": self.attack.text,
            "norm": self.attack.norm,
            "eps": self.attack.eps,
            "evaluator": self.attack.evaluator,
            "query_budget": self.attack.queries,
            **self.statuses,
            "success": self.success.as_dict(),
            "mean_queries": self.mean_queries,
            "mean_gradients": self.mean_gradients,
            "median_pixels": self.median_pixels,
            "median_linf": self.median_linf,
            "median_l2": self.median_l2,
            "examples_by_class": {str(c): n for c, n in self.examples_by_class.items()},
        }


@dataclass(frozen=True)
class Summary:
    info: RunInfo
    images: int  # finished so far
    errors: int  # images on which anything ended in an error
    clean_accuracy: Rate
    accuracy: dict[ThreatModel, Rate]  # the images that no attack fooled within each budget
    attacks: list[AttackSummary]
    notes: list[str]
    # The same for each target of an attack, over the images of the other classes.
    targeted: dict[str, dict[ThreatModel, Rate]]

    @property
    def is_partial(self) -> bool:
        return self.info.is_partial

    @property
    def accuracy_by_pixels(self) -> dict[int, Rate]:
        return {int(pixels): rate for pixels, rate in self.curve("pixels").items()}

    @property
    def norms(self) -> list[Norm]:
        return list(dict.fromkeys(budget.norm for budget in self.accuracy))

    @property
    def headline(self) -> dict[ThreatModel, Rate]:
        """For each norm, the first budget that did harm; the largest if none did."""
        chosen: dict[ThreatModel, Rate] = {}
        for norm in self.norms:
            rows = [(b, rate) for b, rate in self.accuracy.items() if b.norm == norm and rate.total]
            harmful = [
                row for row in rows if (row[1].value or 0) < (self.clean_accuracy.value or 0)
            ]
            chosen.update(harmful[:1] or rows[-1:])
        return chosen

    def curve(self, norm: Norm) -> dict[float, Rate]:
        """Accuracy against the budget, in one norm."""
        return {b.limit or 0: rate for b, rate in self.accuracy.items() if b.norm == norm}

    def as_dict(self) -> dict[str, Any]:
        info = asdict(self.info)
        del info["class_names"], info["model_source"], info["identity"], info["arguments"]
        return info | {
            "partial": self.is_partial,
            "images_finished": self.images,
            "errors": self.errors,
            "clean_accuracy": self.clean_accuracy.as_dict(),
            "accuracy_under_attack": [
                {"pixels": pixels, **rate.as_dict()}
                for pixels, rate in self.accuracy_by_pixels.items()
            ],
            "accuracy_by_eps": [
                {"norm": threat.norm, "eps": threat.limit, **rate.as_dict()}
                for threat, rate in self.accuracy.items()
                if threat.norm != "pixels"
            ],
            "accuracy_by_target": [
                {"target": target, "norm": threat.norm, "limit": threat.limit, **rate.as_dict()}
                for target, curve in self.targeted.items()
                for threat, rate in curve.items()
            ],
            "attacks": [attack.as_dict() for attack in self.attacks],
            "notes": self.notes,
        }


def summarise(run: RunReader) -> Summary:
    with run.snapshot() as still:
        return _summary(still)


def _summary(run: RunReader) -> Summary:
    [(images, judged, right)] = run.rows(
        "SELECT count(*), count(prediction), total(prediction = label) FROM samples"
    )
    [(errors,)] = run.rows("SELECT count(DISTINCT sample) FROM outcomes WHERE status = 'error'")
    clean = Rate(int(right), judged)
    attacks = [_attack(run, number, record) for number, record in enumerate(run.attacks, start=1)]
    notes = [*run.info.notes, *_findings(run.info, attacks)]
    if run.info.is_partial:
        done = sum(sum(attack.statuses.values()) for attack in attacks)
        notes.insert(
            0,
            f"Partial: this run is unfinished, with {done:,} of {run.info.images * len(attacks):,} "
            "outcomes. They come in input order, and so are no random sample.",
        )
    else:  # until then, one attack may only be ahead of another
        notes += masking_findings(run)
    curves = accuracy_curves(run)
    targeted = {target_name(run, aim): curve for aim, curve in curves.items() if aim is not None}
    return Summary(run.info, images, errors, clean, curves[None], attacks, notes, targeted)


def _attack(run: RunReader, number: int, record: AttackRecord) -> AttackSummary:
    def tally(table: str, column: str) -> dict[Any, int]:
        query = f"SELECT {column}, count(*) FROM {table} WHERE attack = ? GROUP BY 1"
        return dict(run.rows(query, number))

    [(queries, gradients)] = run.rows(
        "SELECT avg(queries), avg(gradients) FROM outcomes"
        " WHERE attack = ? AND status IN ('fooled', 'not_found')",
        number,
    )
    best = list(
        run.rows("SELECT pixels, linf, l2 FROM examples WHERE attack = ? AND rank = 0", number)
    )
    pixels, linf, l2 = map(_median, zip(*best, strict=True)) if best else (None,) * 3
    return AttackSummary(
        record,
        statuses={status.value: 0 for status in Status} | tally("outcomes", "status"),
        mean_queries=queries or 0.0,
        mean_gradients=gradients or 0.0,
        median_pixels=pixels,
        median_linf=linf,
        median_l2=l2,
        examples_by_class=tally("examples", "prediction"),
        reasons=tally("outcomes", "reason"),
    )


def _median(sizes: tuple[float | None, ...]) -> float | None:
    known = [size for size in sizes if size is not None]
    return median(known) if known else None


def _findings(info: RunInfo, attacks: list[AttackSummary]) -> list[str]:
    notes = []
    if info.labels == "predicted":
        notes.append("No labels were given, so the model's own predictions stand in for them.")
    for summary in attacks:
        attack, reasons = summary.attack, summary.reasons
        for reason, note in _REASON_NOTES.items():
            if reason in reasons and (reason != "budget" or attack.pixels is None):
                notes.append(f"{attack.text} {note.format(reasons[reason])}")
        if attack.target == "all" and summary.success.total:
            reached = sum(summary.examples_by_class.values()) / summary.success.total
            notes.append(f"{attack.text} reached {reached:.1f} wrong classes an image, on average.")
    return notes
