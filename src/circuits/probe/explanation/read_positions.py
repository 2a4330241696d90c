"""Turns a task whose rows are read at several positions into one whose examples are read at one.

A mechanism is told by spans such as `END` and `answer`, and those are different tokens for each prediction of a row.
"""

from math import ceil

import numpy as np
import torch

from circuits.probe.tasks.task import Task

# A head that serves one token in twelve must show in the examples on which the edges are placed. So where a model is
# small enough for that to cost little, each row gives several.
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


def affordable_draws(task: Task, n_weights: int) -> int:
    """Return at how many of its positions each row is read while the edges are placed."""
    return ceil(min(_MOST_EXAMPLES, _WEIGHTS_TIMES_EXAMPLES / n_weights) / len(task))
