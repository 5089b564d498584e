"""Runs each of the paper's experiments as an audit of its own, so each resumes by itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pixelaudit as pa
from pixelaudit.papers.reproduction import Effort, name_if_targeted
from pixelaudit.report.progress import ProgressDisplay

CIFAR, KAGGLE, IMAGENET = "CIFAR-10", "Kaggle", "ImageNet"
_PAPERS_IMAGES, _PAPERS_IMAGENET = 500, 105
# Images at the default size, by pixels: untargeted and targeted. A failed de costs 40,400 queries,
# and with several pixels each is a whole pass.
_DE_IMAGES = {1: (12, 5), 3: (4, 1), 5: (4, 1)}
_PIXEL_IMAGES = {1: (200, 50), 3: (50, 15), 5: (50, 15)}
_KAGGLE_PIXELS = {"allconv": (1, 3), "nin": (1, 5), "vgg16": (1,)}
_SHARES = {"vgg16": 0.3}  # a pixel's cone soon covers its small maps, so each query is dear
_KAGGLE_SHARE = 0.4  # of de's images: the paper's stop rule makes even its successes long


class Trial(NamedTuple):
    data: str
    network: str
    pixels: int
    method: str
    is_targeted: bool = False


@dataclass
class Experiments:
    folder: Path
    data: Mapping[str, pa.Dataset]
    titles: Mapping[str, str]  # of the networks
    effort: Effort
    seed: int
    progress: bool
    results: dict[Trial, pa.Result] = field(default_factory=dict)

    def attacked(self, trial: Trial) -> list[pa.Outcome]:
        """Those on images that the network gets right."""
        outcomes = self.results[trial].outcomes if trial in self.results else []
        return [o for o in outcomes if o.status in (pa.Status.FOOLED, pa.Status.NOT_FOUND)]

    def is_for_all_targets(self, trial: Trial) -> bool:
        return trial in self.results and self.results[trial].attacks[0].target == "all"

    def on_small_images(self, network: str, model: pa.Model) -> None:
        for data in (name for name in (CIFAR, KAGGLE) if name in self.data):
            for pixels in _KAGGLE_PIXELS[network] if data == KAGGLE else _DE_IMAGES:
                for is_targeted in (False, True):
                    self._both_searches(Trial(data, network, pixels, "de", is_targeted), model)
        data = KAGGLE if KAGGLE in self.data else CIFAR
        rival = self.results[Trial(data, network, 1, "de")]
        attack = f"random:queries={rival.attacks[0].queries}"
        self._run(Trial(data, network, 1, "random"), model, attack, rival.info.images)
        search = "lsa:rounds=2" if self.effort.size == "tiny" else "lsa"
        self._run(Trial(CIFAR, network, 1, "lsa"), model, search, self._images(network, 20))
        self._run(
            Trial(CIFAR, network, 1, "fgsm"), model, "fgsm:eps=16/255", self._images(network, 500)
        )

    def on_imagenet(self, model: pa.Model) -> None:
        trial = Trial(IMAGENET, "alexnet", 1, "de")
        self._run(trial, model, self._de(trial), self.effort.images(2, _PAPERS_IMAGENET))
        images = self.effort.images(40, _PAPERS_IMAGENET)
        self._run(trial._replace(method="pixel"), model, self._pixel(trial), images)

    def _both_searches(self, trial: Trial, model: pa.Model) -> None:
        few, many = (
            sizes[trial.pixels][trial.is_targeted] for sizes in (_DE_IMAGES, _PIXEL_IMAGES)
        )
        share = _KAGGLE_SHARE if trial.data == KAGGLE else 1
        self._run(trial, model, self._de(trial), self._images(trial.network, few * share))
        self._run(
            trial._replace(method="pixel"),
            model,
            self._pixel(trial),
            self._images(trial.network, many),
        )

    def _de(self, trial: Trial) -> str:
        options = [
            f"pixels={trial.pixels}",
            f"stop={'label' if trial.data == CIFAR else 'confidence'}",
        ]
        if self.effort.size == "tiny":
            options += ["population=4", "generations=2"]
        elif self.effort.size == "full" and trial[::2] == (KAGGLE, 1, False):
            options += ["generations=200"]  # the paper's budget against random search
        if trial.is_targeted:
            # One random target an image estimates the rate of all nine, at a ninth of the cost.
            options += ["target=all" if self.effort.size == "full" else "target=random"]
        return f"de:{','.join(options)}"

    def _pixel(self, trial: Trial) -> str:
        targets = ",target=all" if trial.is_targeted else ""
        queries = ",queries=16" if self.effort.size == "tiny" else ""
        return f"pixel:pixels={trial.pixels}{targets}{queries}"

    def _images(self, network: str, default: float) -> int:
        return self.effort.images(default * _SHARES.get(network, 1), _PAPERS_IMAGES)

    def _run(self, trial: Trial, model: pa.Model, attack: str, images: int) -> None:
        name = name_if_targeted(f"{trial.method}-{trial.pixels}", trial.is_targeted)
        place = Path(trial.data.lower(), trial.network, name)
        ProgressDisplay(0, self.progress).say(f"\n{place}")
        self.results[trial] = pa.audit(
            model, self.data[trial.data], attacks=attack, limit=images, seed=self.seed,
            out=self.folder / place, allow_chance=self.effort.size == "tiny",
            progress=self.progress,
        )  # fmt: skip
