"""Delving into the pixels of adversarial samples: as it seems to have run, and soundly."""

import os
from dataclasses import replace
from typing import Any

import pixelaudit as pa
from pixelaudit.core.errors import InputError, require_whole
from pixelaudit.core.framing import Framing
from pixelaudit.core.spaces import SPACES
from pixelaudit.papers.forensics import claims, figures, tables
from pixelaudit.papers.forensics.attacker import SEARCHES
from pixelaudit.papers.forensics.experiments import Experiments
from pixelaudit.papers.forensics.network import Network
from pixelaudit.papers.forensics.rows import INCEPTION, RESNET, VGG
from pixelaudit.papers.reproduction import (
    Effort,
    Reproduction,
    Size,
    claim_folder,
    labelled,
    load_or_hint,
    publish,
)

_NOTES = [
    "Faulty: the attack is told that inputs lie in 0..1, though Keras's preprocessing has put them "
    "in -1..1 (InceptionV3) or around the mean colour (the others), and eps is in those units. The "
    "paper does not state its settings, so this set-up is an inference from its figures.",
    "Sound: pixelaudit's own attacks, with the same eps in grey levels. Distances are in each "
    "network's Keras units for both.",
]


def reproduce_pixel_forensics(
    imagenet: Any,
    labels: Any = None,
    *,
    inception: Any = "timm:inception_v3.tv_in1k",
    resnet: Any = "timm:resnet50.tv_in1k",
    vgg: Any = "timm:vgg19.tv_in1k",
    out: str | os.PathLike[str] = "runs/pixel-forensics",
    size: Size = "default",
    scale: float = 1,
    seed: int = 0,
    device: str = "auto",
    progress: bool = True,
) -> Reproduction:
    """Run the paper's experiments in both set-ups, and write `out`/index.html.

    The three models are PyTorch's. The same call goes on after a stop, and a larger `scale` does
    only the new work.
    """
    effort, seed = Effort(size, scale), require_whole("seed", seed, least=0)
    dataset, networks = pa.open_data(imagenet, labels), {}
    indices = dataset.sample(effort.images(1000, 1000), seed)
    job: dict[str, Any] = {"size": size, "seed": seed, "images": len(dataset)}
    for role, option, source, genuine, space in (
        (INCEPTION, "inception", inception, "inceptionv3", "tf"),
        (VGG, "vgg", vgg, "vgg19", "caffe"),
        (RESNET, "resnet", resnet, "resnet50", "caffe"),
    ):
        model = load_or_hint(source, option, device)
        if (backend := pa.torch_backend(model)) is None:
            raise InputError(f"--{option} must be a PyTorch model, unlike {model.name}")
        if not dataset.has_labels:
            raise InputError(f"{dataset.source} has no labels, and the paper's rates need them")
        # Keras resizes the whole image, where these models' own recipes crop it.
        model = replace(model, framing=Framing(model.framing.size, 3))
        prepared = pa.prepare(model, dataset, limit=len(indices), seed=seed)
        networks[role] = Network(role, labelled(role, model, genuine), *prepared, SPACES[space])
        job[f"{role} weights digest"] = backend.weights_digest()
    folder = claim_folder(out, job)
    lab = Experiments(folder, networks, dataset, indices, effort, seed, progress)
    lab.run()
    l2, linf = SEARCHES[size]
    notes = [
        *_NOTES,
        f"{effort.in_words(seed)} CW-L2 has {l2} and CW-Linf has {linf}, where the paper has 9 "
        "searches of 1,000 steps.",
    ]
    sections = [claims.of(lab), *tables.of(lab)]
    return publish(folder, "Delving into the pixels, reproduced", notes, sections, figures.of(lab))
