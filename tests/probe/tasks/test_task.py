"""A task is plain data: whatever belongs to an example goes with it."""

from dataclasses import fields

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import circuits
from circuits import Task
from circuits.probe.tasks.metrics import prompts_hardly_differ

PROMPTS = [
    dict(clean="A B gave", corrupt="A C gave", answers=["Mary said"], wrong_answers=["John"]),
    dict(clean="the B to A", corrupt="the C to A", answers=["John", "Mary"], wrong_answers=["C"]),
    dict(clean="John gave the A to", corrupt="Mary gave the A to", answers=["B"], wrong_answers=["C to"]),
]
SUBJECTS = [1, 1, 0]


@pytest.fixture(scope="module")
def model(worded):
    return circuits.load(worded)


def task_of(model, indices):
    return Task.from_prompts(model, [PROMPTS[index] | {"word_idxs": {"subject": SUBJECTS[index]}} for index in indices])


@given(st.lists(st.integers(0, 2), min_size=1, max_size=4))
def test_a_subset_is_the_task_that_those_rows_would_make(model, indices):
    whole = task_of(model, range(3))
    subset, expected = whole.subset(indices), task_of(model, indices)
    assert subset.rows == tuple(whole.rows[index] for index in indices)
    assert [named["subject"] for named in subset.named_spans] == [(SUBJECTS[index] + 1,) for index in indices]
    assert (subset.token_texts, subset.full_answers) == (expected.token_texts, expected.full_answers)
    assert subset.provenance == expected.provenance
    assert torch.equal(subset.clean[:, : expected.width], expected.clean)


def test_it_has_no_private_fields():
    assert [field.name for field in fields(Task) if field.name.startswith("_")] == []


@pytest.mark.parametrize(
    "clean, corrupt, hardly",
    [
        ([3.0, 3.2, 2.8], [0.0, 0.1, -0.1], False),
        ([0.011, 0.012, 0.010], [0.001, 0.002, 0.001], False),  # Small numbers, as probabilities may be.
        ([3.0, -2.0, 2.0], [0.0, 0.0, 0.0], True),  # Within two standard errors.
        ([-10.0, -10.0], [-10.1, -10.1], True),  # Under 2% of the metric.
        ([1e-7], [0.0], True),  # Rounding.
    ],
)
def test_when_prompts_hardly_differ(clean, corrupt, hardly):
    assert prompts_hardly_differ(np.array(clean), np.array(corrupt)) == hardly
