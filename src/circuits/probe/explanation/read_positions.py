"""Turns a task whose rows are read at several positions into one whose examples are read at one.

A mechanism is told by spans such as `END` and `answer`, and those are different tokens for each prediction of a row.
"""

import numpy as np
import torch

from circuits.probe.tasks.task import Task

# The examples on which the groups are made. A head that serves one token in twelve must show in them, so a small model
# gets many, from several positions of each row if need be. On a large one, more would cost time and change little.
_FEWEST_ROWS = 48
_MOST_EXAMPLES = 256
_WEIGHTS_TIMES_EXAMPLES = 3e9


def at_one_position(task: Task, rng: np.random.Generator, draws: int = 1) -> Task:
    """Return a task in which each row stands `draws` times, each time read at another of its positions."""
    n_positions = task.answers.shape[1]
    if n_positions == 1:
        return task
    shuffled = rng.permuted(np.tile(np.arange(n_positions), (len(task), 1)), axis=1)[:, :draws]
    drawn = torch.from_numpy(shuffled.reshape(-1, 1))
    repeated = task.subset(np.repeat(np.arange(len(task)), shuffled.shape[1]))
    return repeated.copy_with(
        positions=repeated.positions.gather(1, drawn),
        answers=repeated.answers.gather(1, drawn),
        wrong_answers=None if repeated.wrong_answers is None else repeated.wrong_answers.gather(1, drawn),
    )


def rows_and_draws(n_rows: int, n_weights: int) -> tuple[int, int]:
    """Return on how many of a task's rows the groups are made, and at how many of its positions each is read."""
    affordable = int(min(_WEIGHTS_TIMES_EXAMPLES / n_weights, _MOST_EXAMPLES))
    return min(n_rows, max(affordable, _FEWEST_ROWS)), max(1, affordable // n_rows)
