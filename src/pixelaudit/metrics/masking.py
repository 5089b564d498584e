"""Signs that gradients hide how weak a model is: a search that reads only scores does better."""

from collections.abc import Iterator

from pixelaudit.core.text import counted
from pixelaudit.core.threat import L0
from pixelaudit.store import RunReader
from pixelaudit.store.queries import fooled_samples


def masking_findings(run: RunReader) -> Iterator[str]:
    for target in dict.fromkeys(a.target for a in run.attacks if a.access == "gradients"):
        yield from _against(run, target)


def _against(run: RunReader, target: str | None) -> list[str]:
    white_box = [a for a in run.attacks if a.target == target and a.access == "gradients"]
    black_box = [a for a in run.attacks if a.target == target and a.access != "gradients"]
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
    lp_attacks = [attack for attack in white_box if attack.norm != "pixels"]
    blind, guided = (fooled_samples(run, side, L0(None)) for side in (black_box, lp_attacks))
    if not findings and lp_attacks and len(blind) > len(guided):
        findings.append(
            f"Score-only searches beat the gradient attacks, fooling {len(blind)} images against "
            f"{len(guided)}, though with other budgets. Either the model resists only small Lp "
            "perturbations, or its gradients mask its weakness: square, at the same eps, tells "
            "which."
        )
    return findings
