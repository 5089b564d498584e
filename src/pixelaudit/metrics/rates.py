"""A share that knows its denominator."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from scipy.special import bdtr, betaincinv


def exact_interval(count: float, total: float) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval."""
    rest = total - count
    low = betaincinv(count, rest + 1, 0.025) if count else 0.0
    high = betaincinv(count + 1, rest, 0.975) if rest > 0 else 1.0
    return float(low), float(high)


def sign_test(one: int, other: int) -> float:
    """The chance of so uneven a split between two sides that are alike."""
    return min(2 * float(bdtr(min(one, other), one + other, 0.5)), 1.0)


@dataclass(frozen=True)
class Rate:
    count: int
    total: int

    @classmethod
    def of(cls, flags: Iterable[object]) -> "Rate":
        values = list(map(bool, flags))
        return cls(sum(values), len(values))

    @property
    def value(self) -> float | None:
        return self.count / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float]:
        return exact_interval(self.count, self.total)

    def as_dict(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "total": self.total,
            "rate": self.value,
            "interval": list(self.interval),
        }

    @staticmethod
    def spell_out(record: Any) -> dict[str, Any]:
        """A record's fields for JSON. `revive` reads them back."""
        rates = {k: v.as_dict() for k, v in vars(record).items() if isinstance(v, Rate)}
        return asdict(record) | rates

    @classmethod
    def revive(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The same fields, with a `Rate` for each that `as_dict` made."""
        return {
            name: cls(v["count"], v["total"]) if isinstance(v, dict) and "interval" in v else v
            for name, v in fields.items()
        }

    @staticmethod
    def flatten(record: Any) -> dict[str, Any]:
        """A record's fields for a table: each rate as its value, and NaN for what is undefined."""
        row = {k: v.value if isinstance(v, Rate) else v for k, v in vars(record).items()}
        return {name: math.nan if value is None else value for name, value in row.items()}

    def __str__(self) -> str:
        if self.value is None:
            return "0/0"
        low, high = self.interval
        return f"{self.count}/{self.total} = {self.value:.1%} ({low:.1%} to {high:.1%})"
