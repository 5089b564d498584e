"""`inspect` and the paper's detectors, on examples that other tools made."""

import time

import cases
import numpy as np
import peer_sets as sets

import pixelaudit as pa
from pixelaudit import defences

PHOTOS = {
    "plain": lambda images: images,
    "dark": lambda images: images // 5,
    "grey": lambda images: images.mean(3, keepdims=True).repeat(3, 3).astype(np.uint8),
    "low-contrast": lambda images: 108 + images // 6,
}


def can_occur(code, photo):
    """Grey has no channel order, and 8 levels cannot take mid-grey out of range."""
    return (code, photo) not in (("channel-order", "grey"), ("out-of-range", "low-contrast"))


def findings(case, arguments):
    missed = accused = faulty = sound = 0
    for photo, alter in PHOTOS.items():
        images = alter(case.images)
        labels = pa.load_model(case.net, **case.preprocessing).logits(images).argmax(1)
        for recipe in sets.RECIPES:
            clean, changed = recipe.make(case.net, images, labels)
            space = None if recipe.save else recipe.space
            found = pa.inspect(clean, changed, space=space, **dict(recipe.budget)).findings
            codes = {finding.code for finding in found}
            wanted = {code for code in recipe.faults.split() if can_occur(code, photo)}
            if recipe.faults and not wanted:
                continue
            is_wrong = bool(wanted - codes if wanted else codes)
            faulty, missed = faulty + bool(wanted), missed + (is_wrong and bool(wanted))
            sound, accused = sound + (not wanted), accused + (is_wrong and not wanted)
            print(
                f"{'WRONG' if is_wrong else 'ok':5} {photo}, {recipe.tool} in {recipe.space}: "
                f"wanted {sorted(wanted)}, found {sorted(codes)}",
                flush=True,
            )
    print(f"missed a fault in {missed} of {faulty} sets; accused {accused} of {sound} sound ones")


def detectors(case, arguments):
    model = pa.load_model(case.net, **case.preprocessing)
    paper = {
        "range gap": defences.RangeGap.from_paper(),
        "midpoint": defences.MidpointShift.from_paper(),
        "zeros, -1..1": defences.ZeroCount.from_paper("tf"),
        "zeros, Caffe": defences.ZeroCount.from_paper("caffe"),
        "disagreement": defences.Disagreement.from_paper(model, pa.load_model(arguments.other)),
    }
    recipes = {
        "ART PGD, Caffe values clipped to 0..1": ("caffe", sets.art(8, (0, 1))),
        "ART PGD, -1..1 values clipped to 0..1": ("tf", sets.art(16 / 255, (0, 1))),
        "torchattacks FGSM on -1..1 values": ("tf", sets.tattacks(sets.FGSM, 16 / 255)),
        "torchattacks FGSM on Caffe values": ("caffe", sets.tattacks(sets.FGSM, 8)),
        "ART PGD, sound": ("unit", sets.art(8 / 255, (0, 1))),
    }
    made = {
        name: sets.Recipe("", "", *recipe, sets.as_png).make(case.net, case.images, case.labels)[1]
        for name, recipe in recipes.items()
    }
    ours = pa.audit(model, case.images, case.labels, "pgd:steps=7,stop=never", progress=False)
    made["our pgd"] = [outcome.image for outcome in ours.outcomes if outcome.image is not None]
    for name, images in {"clean": case.images, **made}.items():
        flagged = {title: int(d.flags(images).sum()) for title, d in paper.items()}
        print(f"{name}, of {len(images)}: {flagged}", flush=True)


def speed(case, arguments):
    clean = np.stack([image for image, _ in cases.labelled(arguments.data)])
    signs = np.random.default_rng(0).choice(np.int16([-8, 8]), clean.shape)
    changed = (clean + signs).clip(0, 255).astype(np.uint8)
    jobs = {"inspect": lambda: pa.inspect(clean, changed)}
    for kind in (
        defences.RangeGap,
        defences.MidpointShift,
        defences.ZeroCount,
        defences.IsolatedPixel,
    ):
        jobs[kind.name] = lambda kind=kind: kind().score(changed)
    for name, job in jobs.items():
        started = time.perf_counter()
        job()
        print(f"{name}: {time.perf_counter() - started:.2f} s for {len(clean):,} images")
    gaps = [int(defences.RangeGap.from_paper(e / 255).flags(clean).sum()) for e in (8, 16)]
    print(f"clean images with a range gap of 8 and of 16: {gaps}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (findings, detectors, speed)}
    parser = cases.parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--other", default="timm:inception_v3.tv_in1k")
    arguments = parser.parse_args()
    parts[arguments.part](cases.load(arguments), arguments)
