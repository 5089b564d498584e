"""Signs that gradients hide how weak a model is: a search that reads only scores does better."""

import math

from pixelaudit.core.threat import ThreatModel, threat_model
from pixelaudit.store import RunReader

_FOOLED = """
SELECT DISTINCT sample FROM examples e JOIN attacks a ON a.id = e.attack
WHERE a.uses_gradients = ? AND a.target IS ? AND e.{norm} <= ?
"""
_FOOLED_FAINTLY = """
SELECT sample FROM examples JOIN attacks a ON a.id = attack
WHERE a.uses_gradients AND a.target IS ? AND a.norm != 'pixels'
"""


def masking_findings(run: RunReader) -> list[str]:
    findings: list[str] = []
    guided = [attack for attack in run.attacks if attack.uses_gradients]
    for target in dict.fromkeys(attack.target for attack in guided):
        budgets = dict.fromkeys(attack.threat_model for attack in guided if attack.target == target)
        findings += _against(run, target, list(budgets))
    return findings


def _against(run: RunReader, target: str | None, budgets: list[ThreatModel]) -> list[str]:
    def fooled(uses_gradients: bool, budget: ThreatModel) -> set[int]:
        query = _FOOLED.format(norm=budget.norm)
        return {s for (s,) in run.rows(query, uses_gradients, target, budget.limit or math.inf)}

    findings = []
    for budget in (budget for budget in budgets if budget.limit is not None):
        blind, guided = fooled(False, budget), fooled(True, budget)
        # Two pixel searches differ on an image or two by chance.
        if len(blind) > len(guided) or (blind - guided and budget.norm != "pixels"):
            findings.append(
                f"Within {budget}, a score-only search beat the gradient attacks on "
                f"{len(blind - guided)} of the images: they were too short, or the model's "
                "gradients mask its weakness."
            )
    blind = fooled(False, threat_model("pixels", None))
    guided = {sample for (sample,) in run.rows(_FOOLED_FAINTLY, target)}
    if not findings and len(blind) > len(guided) and any(b.norm != "pixels" for b in budgets):
        findings.append(
            f"Score-only searches beat the gradient attacks, fooling {len(blind)} images against "
            f"{len(guided)}, though with other budgets. Either the model resists only faint "
            "changes, or its gradients mask its weakness: square, at the same eps, tells which."
        )
    return findings
