"""Signs that gradients hide how weak a model is: a search that reads only scores does better."""

from collections.abc import Iterator

from pixelaudit.core.text import counted
from pixelaudit.store import RunReader
from pixelaudit.store.queries import fooled_samples, stages_that_won

# The stages of a cascade that take no gradients, and what it starts with.
_BY_LABELS = ("rays", "boundary-normals")
_BY_SCORES = ("square", "estimated-gradients", *_BY_LABELS)


def masking_findings(run: RunReader) -> Iterator[str]:
    for access, stages in (("gradients", _BY_SCORES), ("scores", _BY_LABELS)):
        attacks = [a for a in run.attacks if a.access == access and a.norm != "pixels"]
        if images := stages_that_won(run, attacks, stages):
            yield (
                f"On {counted(images, 'image')}, a search that does without the model's {access} "
                f"succeeded where they had failed, so its {access} hide its weakness. That is no "
                "defence, and an attacker who works round it may do better still."
            )
    for target in dict.fromkeys(a.target for a in run.attacks if a.access == "gradients"):
        yield from _against(run, target)


def _against(run: RunReader, target: str | None) -> list[str]:
    alike = [a for a in run.attacks if a.target == target and not a.confidence]
    white_box = [attack for attack in alike if attack.access == "gradients"]
    black_box = [attack for attack in alike if attack.access != "gradients"]
    findings = []
    for threat in dict.fromkeys(a.threat_model for a in white_box if a.threat_model.limit):
        blind, guided = (fooled_samples(run, side, threat) for side in (black_box, white_box))
        # Two pixel searches differ on an image or two by chance.
        if len(blind) > len(guided) or (blind - guided and threat.norm != "pixels"):
            findings.append(
                f"Within {threat}, a score-only search beat the gradient attacks on "
                f"{counted(len(blind - guided), 'image')}. Either they were too short, or the "
                "model's gradients mask its weakness."
            )
    return findings
