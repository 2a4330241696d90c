"""The two figures by which the MIB benchmark (Mueller et al. 2025) judges a ranking of edges.

It keeps the top of the ranking at ten sizes, drops the edges that dangle, and measures the faithfulness of each. Over
the share of the edges that is kept, CMD is the area between that curve and 1, and CPR the area under it.
"""

from collections.abc import Mapping

import numpy as np
from scipy.integrate import trapezoid

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


def sizes(n_edges: int) -> list[int]:
    """The ten sizes, rounded down as in MIB. In a small model the first few are 0."""
    return [int(share * n_edges) for share in SHARES]


def cmd_and_cpr(faithfulness_by_size: Mapping[int, float], n_edges: int) -> tuple[float, float]:
    """Both areas, or NaN if a size was not measured."""
    curve = np.array([faithfulness_by_size.get(size, np.nan) for size in sizes(n_edges)])
    return float(trapezoid(np.abs(1 - curve), SHARES)), float(trapezoid(curve, SHARES))
