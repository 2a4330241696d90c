"""Attention-only models with every weight written down, so that the right answer is known."""

from circuits.handbuilt.demonstration import ToyRun, run_toy
from circuits.handbuilt.induction import induction_model, induction_weights
from circuits.handbuilt.kit import Copy, Head, Match, build
from circuits.handbuilt.planting import PLANTED, Planted, planted

__all__ = [
    "PLANTED",
    "Copy",
    "Head",
    "Match",
    "Planted",
    "ToyRun",
    "build",
    "induction_model",
    "induction_weights",
    "planted",
    "run_toy",
]
