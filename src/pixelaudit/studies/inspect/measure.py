"""`inspect`: what an attack did to the pixels, and whether it was set up soundly."""

from typing import Any

import numpy as np

from pixelaudit.api.result import Run, as_result
from pixelaudit.attacks import LpAttack
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.core.spaces import PIXEL, Space, normalised_space, space_named
from pixelaudit.core.threat import ThreatModel, threat_model
from pixelaudit.data.pairs import Levels, Pairs, in_colour, open_pairs
from pixelaudit.report.progress import ProgressDisplay
from pixelaudit.store import RunReader
from pixelaudit.studies.inspect.diagnosis import Diagnosis
from pixelaudit.studies.inspect.result import EXTRA, Inspection, stored_inspections
from pixelaudit.studies.inspect.statistics import ImagePair, PixelStatistics, in_parallel
from pixelaudit.studies.inspect.symptoms import Symptoms, symptoms_of


def inspect(
    clean: Any,
    perturbed: Any,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    pixels: int | None = None,
    space: str | None = None,
    mean: Any = None,
    std: Any = None,
    show_in: str | None = None,
    bits: int | None = None,
    window: tuple[float, float] | str | None = None,
    progress: bool = False,
) -> Inspection:
    """Check adversarial examples from any tool against their clean images. No model is needed.

    Each side is a folder, an image, an array, or an `.npy` or `.npz` file. `space` is that of
    float arrays: pixel, unit, caffe, tf or imagenet; `mean` and `std` give any other. `eps`, on the
    0..1 scale, or `pixels` is the limit that the attack should have kept. Statistics are in
    `show_in`, or else in the floats' stated space.
    """
    threat = _stated_threat(eps, norm, pixels)
    stated = None if space is None else space_named(space)
    if mean is not None or std is not None:
        if stated:
            raise InputError("give the space by its name or by mean and std, and not both")
        stated = normalised_space(0 if mean is None else mean, 1 if std is None else std)
    shown = space_named(show_in or stated or PIXEL)
    pairs = open_pairs(clean, perturbed, stated, bits=bits, window=window)
    return _examine(pairs, threat, shown, progress)


def inspect_run(
    run: Run, attack: str | None = None, *, show_in: str = "pixel", progress: bool = False
) -> Inspection:
    """The same for the examples of a run, or of one of its attacks. Its report gets the tables.

    Examples at the model's input come before PNG files, and are never mixed with them.
    """
    store = as_result(run).store
    texts = [record.text for record in store.attacks]
    chosen = texts if attack is None else store.attacks_called(attack)
    if not chosen:
        raise InputError(f"the run has no attack {attack}; it has {', '.join(texts)}")
    uploads = {record.text: record.upload for record in store.attacks if record.text in chosen}
    at_input = [text for text, upload in uploads.items() if upload is None]
    lossless = [text for text, upload in uploads.items() if upload and upload.is_lossless]
    if not (chosen := at_input or lossless):
        raise InputError(
            "in a JPEG file, the attack's change cannot be told from that of compression: "
            "inspect an attack with file=png, or one without a file"
        )
    pairs = _stored_pairs(store, chosen, are_files=not at_input)
    found = _examine(pairs, None, space_named(show_in), progress)
    kind = "examples" if chosen == texts else "inputs" if at_input else "PNG files"
    name = f"All {kind}" if attack is None else ", ".join(chosen)
    store.save_extra(EXTRA, stored_inspections(store) | {name: found.as_dict()})
    return found


def _stored_pairs(store: RunReader, attacks: list[str], are_files: bool) -> Pairs:
    examples = [e for attack in attacks for e in store.examples(attack, every_target=True)]
    if not examples:
        raise InputError(f"{store.folder} holds no examples of {', '.join(attacks)}")
    read = store.photo if are_files else store.picture
    return Pairs(
        [example.path for example in examples],
        lambda i: (read(examples[i].clean_path), read(examples[i].path)),
    )


def _stated_threat(eps: Any, norm: Any, pixels: int | None) -> ThreatModel | None:
    if pixels is not None and eps is not None:
        raise InputError("give one budget: eps or pixels")
    if eps is None:
        return None if pixels is None else threat_model("pixels", require_whole("pixels", pixels))
    try:
        attack = LpAttack(eps=eps, norm=norm)  # the same checks of the unit as in a run
    except InputError as error:
        raise InputError(str(error).removeprefix("pgd: ")) from None
    return threat_model(attack.norm, attack.eps)


def _examine(pairs: Pairs, threat: ThreatModel | None, shown: Space, progress: bool) -> Inspection:
    def finite(index: int) -> tuple[Levels, Levels, bool]:
        clean, perturbed = pairs.read(index)
        if clean.dtype != np.uint8 and not np.isfinite(clean).all():
            raise InputError(f"clean image {pairs.names[index]} holds NaN or infinity")
        if len(shown.zero) > clean.shape[2]:
            clean, perturbed = in_colour(clean), in_colour(perturbed)
        if perturbed.dtype == np.uint8 or (is_number := np.isfinite(perturbed)).all():
            return clean, perturbed, False
        return clean, np.where(is_number, perturbed, clean), True

    def measure(index: int) -> tuple[PixelStatistics, Symptoms]:
        clean, perturbed, has_nan = finite(index)
        name, pair = pairs.names[index], ImagePair(clean, perturbed, pairs.dust)
        return PixelStatistics.of(name, pair, shown), symptoms_of(name, pair, has_nan)

    statistics, found = PixelStatistics(shown), []
    with ProgressDisplay(len(pairs), progress) as display:
        for own, symptoms in in_parallel(measure, len(pairs)):
            statistics.add(own)
            found.append(symptoms)
            display.advance(1)
    worst = int(np.argmax(statistics.l2))
    largest = pairs.names[worst], *finite(worst)[:2]
    findings = Diagnosis(found, threat, pairs.space).findings()
    return Inspection(findings, statistics, largest, pairs.notes)
