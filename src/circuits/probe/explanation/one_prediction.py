"""Turns a task into one in which each example is one prediction of one token.

A mechanism is told by spans such as `END` and `answer`. Those are different tokens for each position that a row reads,
and for each token of a long answer.
"""

from collections.abc import Collection
from itertools import takewhile

import numpy as np
import torch
from torch.nn.functional import pad

from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.tasks.answers import Answers, Tokens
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


def at_deciding_token(task: Task, whole_task: Task, vocabulary: Vocabulary) -> Task:
    """Return a task whose answers are one token: the first that says which answer it is.

    The tokens before that one are added to both prompts. They are those that the right and the wrong answers share, or
    without wrong answers those that all answers of the `whole_task` share, such as the space before a digit.
    """
    if not has_long_answers(whole_task):
        return task
    all_right = {tokens for answers in whole_task.full_answers for tokens in answers.right}
    shared_by_all = _shared_start(all_right) if len(all_right) > 1 else ()
    starts = [_shared_start({*right, *wrong}) if wrong else shared_by_all for right, wrong in task.full_answers]

    clean, corrupt = (pad(prompts, (0, max(map(len, starts)))) for prompts in (task.clean, task.corrupt))
    deciding, token_texts = [], []
    for example, (start, answers, texts) in enumerate(zip(starts, task.full_answers, task.token_texts, strict=True)):
        added = slice(int(task.lengths[example]), int(task.lengths[example]) + len(start))
        clean[example, added] = corrupt[example, added] = torch.tensor(start, dtype=torch.long)
        deciding.append(
            Answers(*(tuple(dict.fromkeys((tokens[len(start)],) for tokens in of_kind)) for of_kind in answers))
        )
        token_texts.append(
            texts | {name: [*texts[name], *vocabulary.token_texts(start)] for name in ("clean", "corrupt")}
        )
    return task.copy_with(
        clean=clean,
        corrupt=corrupt,
        positions=task.positions_by_example + torch.tensor([[len(start)] for start in starts]),
        answers=torch.tensor([answers.right[0] for answers in deciding]),
        wrong_answers=None if task.wrong_answers is None else torch.tensor([answers.wrong[0] for answers in deciding]),
        full_answers=tuple(deciding),
        token_texts=tuple(token_texts),
    )


def has_long_answers(task: Task) -> bool:
    return any(len(tokens) > 1 for right, wrong in task.full_answers for tokens in (*right, *wrong))


def _shared_start(answers: Collection[Tokens]) -> Tokens:
    """The tokens with which all these answers start. Each keeps at least one token after them."""
    columns = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*(tokens[:-1] for tokens in answers), strict=False))
    return tuple(tokens[0] for tokens in columns)
