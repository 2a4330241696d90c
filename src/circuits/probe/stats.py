"""Means and ratios with 95% intervals over examples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import stdtrit

_ENDS = ("", "_low", "_high")
Interval = tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."], Float[np.ndarray, "..."]]


def interval(values: ArrayLike, per: ArrayLike = 1.0, present: ArrayLike = True) -> Interval:
    """(estimate, low, high) of sum(values) / sum(per) along the last axis, whose entries are independent.

    Student's t on the linearised ratio; with `per` = 1 that is the usual interval of a mean. Entries that
    are not `present` do not count. One entry gives no interval (NaN), and a zero denominator no estimate.
    """
    mask = np.asarray(present)
    top, bottom, mask = np.broadcast_arrays(np.asarray(values, float) * mask, np.asarray(per, float) * mask, mask)
    count, total = mask.sum(-1), bottom.sum(-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.where(total == 0, np.nan, top.sum(-1) / total)
        squares = ((top - ratio[..., None] * bottom) ** 2).sum(-1)
        half = stdtrit(count - 1, 0.975) * np.sqrt(squares * count / (count - 1)) / np.abs(total)
    return ratio, ratio - half, ratio + half


@dataclass(frozen=True)
class Estimate:
    """A number with the ends of its 95% interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        ends = "" if np.isnan(self.low) else f" ({self.low:{spec}} to {self.high:{spec}})"
        return format_or_dash(self.value, spec) + ends


def estimate(values: ArrayLike, per: ArrayLike = 1.0) -> Estimate:
    return Estimate(*map(float, interval(values, per)))


def proportion(values: ArrayLike) -> Estimate:
    return Estimate(*map(float, np.clip(interval(values), 0, 1)))


def estimate_from_row(row: Mapping[str, Any], name: str) -> Estimate:
    return Estimate(*(row[name + end] for end in _ENDS))


def as_columns(name: str, estimate: Estimate) -> dict[str, float]:
    return {name + end: value for end, value in zip(_ENDS, vars(estimate).values(), strict=True)}


def contributions(values: ArrayLike, per: ArrayLike = 1.0) -> Float[np.ndarray, "... entry"]:
    """A number for each entry, whose mean and its interval are the ratio's. Subtracting them pairs two ratios."""
    top, bottom = np.broadcast_arrays(np.asarray(values, float), np.asarray(per, float))
    ratio = interval(top, bottom)[0][..., None]
    with np.errstate(divide="ignore", invalid="ignore"):
        return ratio + (top - ratio * bottom) * bottom.shape[-1] / bottom.sum(-1, keepdims=True)


def format_or_dash(value: float, spec: str) -> str:
    """What was not measured is a dash, never "nan"."""
    return "–" if np.isnan(value) else format(value, spec)
