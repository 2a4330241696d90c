"""Small experiments on what attention cannot do as contexts grow long and stacks grow deep."""

from circuits.limits.depth import rank_collapse
from circuits.limits.linear import linear_attention
from circuits.limits.softmax import dilution, gap_for_weight, sensitivity, weight_for_gap
from circuits.limits.timing import time_attention

__all__ = [
    "dilution",
    "gap_for_weight",
    "linear_attention",
    "rank_collapse",
    "sensitivity",
    "time_attention",
    "weight_for_gap",
]
