"""Gates, against plain torch on transformers' own models."""

import comparisons
from reference import Reference


def test_gates_equal_plain_torch(family):
    comparisons.gates(family[1], Reference(family[0]))
