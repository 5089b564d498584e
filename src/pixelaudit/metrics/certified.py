"""Certified accuracy: the share of the images that is proved to be right, whatever the attack."""

from typing import NamedTuple

from pixelaudit.core.threat import ThreatModel
from pixelaudit.metrics.rates import Rate
from pixelaudit.store import RunReader, queries


class Certificates(NamedTuple):
    """Images, by their index. One that is wrong when clean, or had an error, is only `tried`."""

    certified: set[int]
    tried: set[int]
    refuted: set[int]  # they had a certificate, and yet an example within it

    @property
    def accuracy(self) -> Rate:
        return Rate(len(self.certified), len(self.tried))


def certificates(run: RunReader) -> dict[ThreatModel, Certificates]:
    """From the fewest pixels up. They are all at the model's input."""
    found = {}
    records = (attack for attack in run.attacks if attack.certificate)
    for record in sorted(records, key=lambda attack: attack.threat_model.radius):
        given = queries.certified_samples(run, record)
        refuted = given & queries.fooled_samples(run, run.attacks, record.threat_model)
        tried = set(run.samples_of(record.text))
        found[record.threat_model] = Certificates(given - refuted, tried, refuted)
    return found
