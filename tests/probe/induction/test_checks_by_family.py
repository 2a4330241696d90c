"""All five checks on every family, against plain hooks on the transformers model."""

import comparisons


def test_the_five_checks_equal_plain_hooks(bridge_and_reference, no_trials):
    assert comparisons.verdict(*bridge_and_reference) == []
