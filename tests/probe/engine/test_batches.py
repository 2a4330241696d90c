"""Rows are batched by length and within the budget, and come back as the user gave them."""

import numpy as np
import plain
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import circuits
from circuits import Task
from circuits.probe.model.running.batching import by_length
from circuits.probe.model.running.open_model import open_model

pytestmark = pytest.mark.filterwarnings("ignore::circuits.CircuitsWarning")


def task_of(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    clean, corrupt = torch.randint(1, 96, (2, len(lengths), max(lengths)), generator=generator)
    return Task(clean, corrupt, torch.tensor(lengths)[:, None] - 1, clean[:, :1], corrupt[:, :1])


ANALYSES = {
    "sweep": circuits.patch_heads,
    "screened": lambda model, task: circuits.patch_heads(model, task, top=12),
    "mean": lambda model, task: circuits.ablate(model, task, "L0H1", method="mean"),
    "path": lambda model, task: circuits.patch_path(model, task, "L0H1", "L2H0"),
    "attribution": circuits.logit_attribution,
}


@pytest.mark.parametrize("name", ANALYSES)
def test_a_few_long_prompts_among_short_ones_cost_what_the_two_groups_cost_apart(name, llama, runs):
    ANALYSES[name](llama, task_of([12]))  # The first call tries the shortcuts.

    def tokens_run(lengths):
        runs.clear()
        ANALYSES[name](llama, task_of(lengths))
        return sum(rows * length for rows, length in runs)

    # Each call has a fixed cost too, so both sides make two.
    together = tokens_run(([12] * 12 + [80]) * 2) + tokens_run([1])
    assert together == pytest.approx(tokens_run([12] * 24) + tokens_run([80] * 2), rel=0.02)


@pytest.mark.parametrize("site", ["z", "resid"])
def test_rows_come_back_in_their_order(llama, site):
    task = task_of([4, 30, 5, 17, 31, 3])
    assert_allclose(circuits.patch_heads(llama, task, site=site).per_example, plain.sweep(llama, task, site), atol=1e-4)


def test_attribution_comes_back_in_order(llama):
    task = task_of([4, 30, 5, 17])
    expected = plain.metric(plain.direct(llama, task.clean, 1, 2), task)
    assert_allclose(circuits.logit_attribution(llama, task).per_example[1, 2], expected, atol=1e-4)


def test_a_metric_and_an_error_see_each_rows_own_number(worded, tmp_path):
    (tmp_path / "pairs").write_text(f"title\nclean,corrupt,answer\nA,B,C\n\nA{' B' * 30},B{' B' * 30},C\nB,A,C\n")
    task = Task.from_prompts(worded, tmp_path / "pairs")
    found = circuits.ablate(worded, task, "L0H0", metric=lambda logits, part: torch.tensor(part.rows).float())
    assert task.rows == (3, 5, 6) and found.clean.tolist() == [3, 5, 6]
    with pytest.raises(circuits.CircuitsError, match="not a number for row 6"):
        circuits.ablate(worded, task, "L0H0", metric=lambda logits, part: (5 - torch.tensor(part.rows)).sqrt())


def test_the_budget_sets_the_batch_and_not_the_answer(llama, runs):
    task = task_of([13] * 60)
    tight, largest = circuits.patch_heads(llama, task, memory_mb=1), max(runs)[0]
    assert_allclose(tight.per_example, circuits.patch_heads(llama, task).per_example, atol=1e-5)
    # The 60 examples have 780 rows to compute, so two copies fill a CPU batch.
    assert largest < 30 and max(runs)[0] == 2 * 60


@given(st.lists(st.integers(1, 600), min_size=1, max_size=80), st.integers(0, 3000))
def test_batches_hold_every_row_once_with_little_padding(llama, lengths, tokens):
    own = np.array(lengths)
    with open_model(llama) as adapter:
        batches = list(by_length(adapter, own, lambda length: tokens // length))
    assert sorted(np.concatenate(batches)) == list(range(len(own)))
    for batch in batches:
        assert len(batch) == 1 or len(batch) * own[batch].max() <= tokens
        assert own[batch].max() <= max(own[batch].min() + 8, 1.5 * own[batch].min()) and list(batch) == sorted(batch)
