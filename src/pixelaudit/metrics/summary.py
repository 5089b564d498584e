"""The figures that answer the user's question."""

from dataclasses import asdict, dataclass
from statistics import median
from typing import Any, get_args

from pixelaudit.core.outcome import Status, StopReason
from pixelaudit.core.text import counted
from pixelaudit.core.threat import Norm, ThreatModel
from pixelaudit.core.upload import Upload
from pixelaudit.metrics.accuracy import accuracy_curves, target_name
from pixelaudit.metrics.certified import certificates
from pixelaudit.metrics.masking import masking_findings
from pixelaudit.metrics.rates import Rate
from pixelaudit.metrics.recall import Recall, Recalls
from pixelaudit.metrics.shortcuts import Shortcut, find_shortcuts
from pixelaudit.store import AttackRecord, RunInfo, RunReader, queries

# Each goes on from "The search pixel:pixels=1", and takes a number of images.
_REASON_NOTES = {
    StopReason.OWN_TARGET: "skipped {}, whose true class is the target.",
    StopReason.NOT_WATCHED: "skipped {}, where its target is not a label that counts.",
    StopReason.GAVE_UP: "stopped early on {}, because its best attempt was far from changing the "
    "answer.",
    StopReason.NO_RESPONSE: "is inconclusive on {}, whose scores it never saw move.",
    StopReason.LESS_CONFIDENT: "fooled {} with less than the confidence asked for.",
    StopReason.NO_GRADIENT: "is inconclusive on {}, where its gradient was zero or NaN.",
    StopReason.TOO_LARGE: "fooled {} only with perturbations past its limit. They count as errors.",
    StopReason.OVERRULED: "is inconclusive on {}, where it fooled the model and never the judge. "
    "Check that the model's weights and preprocessing are the service's.",
    StopReason.CLOSE_CALL: "left {} uncertified, as too close to call in floating point.",
    StopReason.BUDGET: "ran out of queries on {}, so a smaller perturbation may exist.",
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
        """Of the images attacked: not those already wrong, skipped, inconclusive or in error."""
        fooled = self.statuses[Status.FOOLED]
        held = self.statuses[Status.NOT_FOUND] + self.statuses[Status.CERTIFIED]
        return Rate(fooled, fooled + held) if self.attack.is_search else Rate(0, 0)

    def as_dict(self) -> dict[str, Any]:
        return {
            "attack": self.attack.text,
            "norm": self.attack.norm,
            "eps": None if self.attack.norm == "pixels" else self.attack.threat_model.limit,
            **_file_of(self.attack.threat_model),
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
    accuracy: dict[ThreatModel, Rate]  # the images that no attack fooled within each threat model
    attacks: list[AttackSummary]
    notes: list[str]
    # The same for each target of an attack, over the images of the other classes.
    targeted: dict[str, dict[ThreatModel, Rate]]
    inconclusive: int  # images on which some search could learn nothing
    shortcuts: list[Shortcut]
    controls: dict[Upload, Rate]  # the photos that are still right when they are only saved again
    # For each class by its number: without an attack, under the key None, and in each threat model.
    recall: dict[ThreatModel | None, dict[int, Recall]]
    certified: dict[ThreatModel, Rate]  # the images that are proved to stay right: a lower bound

    @property
    def is_partial(self) -> bool:
        return self.info.is_partial

    @property
    def accuracy_by_pixels(self) -> dict[int, Rate]:
        return {int(pixels): rate for pixels, rate in self.curve("pixels").items()}

    @property
    def norms(self) -> list[Norm]:
        """Of the attacks at the model's input."""
        return list(dict.fromkeys(threat.norm for threat in self.accuracy if not threat.upload))

    @property
    def headline(self) -> dict[ThreatModel, Rate]:
        """For each kind of file and norm, the first limit that did harm; or else the largest."""
        chosen: dict[ThreatModel, Rate] = {}
        for kind in dict.fromkeys(threat.within(None) for threat in self.accuracy):
            rows = [(b, r) for b, r in self.accuracy.items() if b.within(None) == kind and r.total]
            unharmed = self.controls[kind.upload] if kind.upload else self.clean_accuracy
            harmful = [row for row in rows if (row[1].value or 0) < (unharmed.value or 0)]
            chosen.update(harmful[:1] or rows[-1:])
        return chosen

    def curve(self, norm: Norm, upload: Upload | None = None) -> dict[float, Rate]:
        """Accuracy against the limit, in one norm: at the model's input, or in a kind of file."""
        rows = self.accuracy.items()
        return {b.limit or 0: rate for b, rate in rows if (b.norm, b.upload) == (norm, upload)}

    def as_dict(self) -> dict[str, Any]:
        info = asdict(self.info)
        del info["class_names"], info["model_source"], info["identity"], info["arguments"]
        return info | {
            "partial": self.is_partial,
            "images_finished": self.images,
            "errors": self.errors,
            "inconclusive": self.inconclusive,
            "shortcuts": [asdict(shortcut) for shortcut in self.shortcuts],
            "clean_accuracy": self.clean_accuracy.as_dict(),
            "accuracy_under_attack": [
                {"pixels": pixels, **rate.as_dict()}
                for pixels, rate in self.accuracy_by_pixels.items()
            ],
            "certified_accuracy": [
                {"pixels": threat.limit, **rate.as_dict()}
                for threat, rate in self.certified.items()
            ],
            "accuracy_by_eps": [
                {"norm": threat.norm, "eps": threat.limit, **rate.as_dict()}
                for threat, rate in self.accuracy.items()
                if threat.norm != "pixels" and not threat.upload
            ],
            "accuracy_by_file": [
                {**_file_of(threat), "norm": threat.norm, "limit": threat.limit, **rate.as_dict()}
                for threat, rate in self.accuracy.items()
                if threat.upload
            ],
            "saved_again": [
                {"file": upload.format, "quality": upload.quality, **rate.as_dict()}
                for upload, rate in self.controls.items()
            ],
            "accuracy_by_target": [
                {"target": target, "norm": threat.norm, "limit": threat.limit}
                | _file_of(threat)
                | rate.as_dict()
                for target, curve in self.targeted.items()
                for threat, rate in curve.items()
            ],
            "recall_by_class": [
                {"class": self.info.class_name(label), "undecided": undecided}
                | (
                    {"norm": threat.norm, "limit": threat.limit} | _file_of(threat)
                    if threat
                    else {}
                )
                | rate.as_dict()
                for threat, table in self.recall.items()
                for label, (rate, undecided) in table.items()
            ],
            "attacks": [attack.as_dict() for attack in self.attacks],
            "notes": self.notes,
        }


def _file_of(threat: ThreatModel) -> dict[str, Any]:
    return {"file": threat.upload.format, "quality": threat.upload.quality} if threat.upload else {}


def summarise(stored: RunReader) -> Summary:
    with stored.snapshot() as run:
        return _summary(run)


def _summary(run: RunReader) -> Summary:
    images, answered, right = queries.clean_counts(run)
    errors, clean = len(queries.samples_with(run, Status.ERROR)), Rate(right, answered)
    attacks = [_attack(run, record) for record in run.attacks]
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
    recalls = Recalls(run)
    recall: dict[ThreatModel | None, dict[int, Recall]] = {None: recalls.clean()}
    if not run.info.is_partial:  # until then, most images would count as missed
        recall.update(recalls.under_attack().items())
    inconclusive = len(queries.samples_with(run, Status.INCONCLUSIVE))
    proofs = certificates(run)
    if refuted := set().union(*(own.refuted for own in proofs.values())):
        notes.insert(
            0,
            f"An example was found within the certificate of {counted(len(refuted), 'image')}, so "
            "the model does not always answer an image alike. Trust none of its certificates.",
        )
    return Summary(
        run.info, images, errors, clean, curves[None], attacks, notes, targeted, inconclusive,
        find_shortcuts(run), {u: Rate(*queries.control_counts(run, u)) for u in run.uploads},
        recall, {threat: own.accuracy for threat, own in proofs.items()},
    )  # fmt: skip


def _attack(run: RunReader, attack: AttackRecord) -> AttackSummary:
    statuses = {status.value: 0 for status in Status} | queries.tally(run, attack, "status")
    norms = (queries.example_norms(run, attack, norm) for norm in get_args(Norm))
    pixels, linf, l2 = (median(sizes) if sizes else None for sizes in norms)
    by_class, reasons = (
        queries.tally(run, attack, "prediction"),
        queries.tally(run, attack, "reason"),
    )
    costs = queries.mean_costs(run, attack)
    return AttackSummary(attack, statuses, *costs, pixels, linf, l2, by_class, reasons)


def _findings(info: RunInfo, attacks: list[AttackSummary]) -> list[str]:
    notes = []
    if info.labels == "predicted":
        notes.append("No labels were given, so the model's own predictions stand in for them.")
    for summary in attacks:
        attack, reasons = summary.attack, summary.reasons
        # Running out of queries is the usual end of a search for a fixed number of pixels.
        is_usual = attack.norm == "pixels" and attack.threat_model.limit is not None
        for reason, note in _REASON_NOTES.items():
            if reason in reasons and not (reason == StopReason.BUDGET and is_usual):
                images = counted(reasons[reason], "image")
                notes.append(f"The search {attack.text} {note.format(images)}")
        if attack.target == "all" and summary.success.total:
            reached = sum(summary.examples_by_class.values()) / summary.success.total
            notes.append(
                f"The search {attack.text} reached {reached:.1f} wrong classes an image, "
                "on average."
            )
    return notes
