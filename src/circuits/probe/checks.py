"""A check: a value, its interval, a rule and a sentence. It knows nothing of the question that it answers."""

from dataclasses import dataclass, field

import numpy as np

from circuits.probe.stats import Estimate, format_or_dash

PASS, FAIL, NOT_APPLICABLE = "pass", "fail", "not_applicable"


@dataclass(frozen=True)
class Bar:
    """One condition of a rule: `value`, which is the unfavourable end of an interval, must be above `bar`."""

    what: str
    value: float
    bar: float
    unit: str = "share"

    @property
    def holds(self) -> bool:
        return bool(self.value > self.bar)

    def _shown(self) -> tuple[str, str]:
        """With as many digits as tell the two apart."""
        for digits in range(4):
            spec = f"z.{digits}%" if self.unit == "share" else f"+z.{digits + 2}f"
            value, bar = (format_or_dash(number, spec) for number in (self.value, self.bar))
            if value != bar:
                break
        unit = "" if self.unit == "share" else f" {self.unit}"
        return value + unit, bar + unit


@dataclass(frozen=True)
class Check:
    """`value`, `low` and `high` are the number that decides; `measurements` are what it was made from, and
    `per_sequence` each sequence's part in it. It passes if all of its `bars` are cleared."""

    name: str
    status: str
    summary: str
    rule: str = ""
    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    measurements: dict[str, Estimate] = field(default_factory=dict)
    bars: tuple[Bar, ...] = ()
    per_sequence: tuple[float, ...] = ()
