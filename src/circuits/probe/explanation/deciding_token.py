"""Turns a task whose answers have several tokens into one that is read at each answer's *deciding* token.

A mechanism is told by spans such as `END`, which is another position for each token of an answer. So the tokens before
the deciding one are added to both prompts, and that one becomes the answer.

- With wrong answers, it is the first token at which the right answers part from the wrong ones.
- Without, it is the first that the corruption makes much less likely. So the space before a digit is passed over.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import pad

from circuits.probe.discovery.circuit_runner import CircuitRunner
from circuits.probe.model.anatomy.vocabulary import Vocabulary
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.tasks.answers import Answers, Tokens
from circuits.probe.tasks.metrics import METRICS
from circuits.probe.tasks.task import Task

_MOST_STEPS = 8  # The tokens at the start of an answer that are tried, if there is no wrong one.
_LARGE_GAP = 0.5  # Of the largest gap between clean and corrupt in the log-probability of any of those tokens.


def has_long_answers(task: Task) -> bool:
    return any(len(tokens) > 1 for right, wrong in task.full_answers for tokens in (*right, *wrong))


def at_deciding_token(adapter: Adapter, task: Task, memory_mb: int | None) -> Task | None:
    """Return the task with answers of one token. A row that no token decides is left out, and if all are, None."""
    if not has_long_answers(task):
        return task
    if task.wrong_answers is None:
        starts = _starts_before_the_gap(adapter, task, memory_mb)
    else:
        parting = enumerate(map(_start_before_parting, task.full_answers))
        starts = [(example, start) for example, start in parting if start is not None]
    return _after_starts(adapter, task, starts) if starts else None


def _next_tokens(answers: Answers, start: Tokens) -> Answers:
    """The token that follows this start in each of the answers that have it."""

    def following(of_kind: Sequence[Tokens]) -> tuple[Tokens, ...]:
        longer = (tokens for tokens in of_kind if len(tokens) > len(start) and tokens[: len(start)] == start)
        return tuple(dict.fromkeys((tokens[len(start)],) for tokens in longer))

    return Answers(following(answers.right), following(answers.wrong))


def _start_before_parting(answers: Answers) -> Tokens | None:
    """The start of a right answer after which right and wrong tokens differ. "1" against "12" has none."""
    for tokens in answers.right:
        for step in range(len(tokens)):
            right, wrong = _next_tokens(answers, tokens[:step])
            if wrong and set(right).isdisjoint(wrong):
                return tokens[:step]
    return None


def _starts_before_the_gap(adapter: Adapter, task: Task, memory_mb: int | None) -> list[tuple[int, Tokens]]:
    """Each example with the start of its first answer after which its two prompts first disagree much."""
    candidates = [
        (example, answers.right[0][:step])
        for example, answers in enumerate(task.full_answers)
        for step in range(min(len(answers.right[0]), _MOST_STEPS))
    ]
    runner = CircuitRunner(adapter, _after_starts(adapter, task, candidates), METRICS["logprob"], memory_mb)
    runner.run({})
    gaps = abs(runner.gaps)
    examples = np.array([example for example, _ in candidates])
    chosen = []
    for example in range(len(task)):
        (steps,) = np.nonzero(examples == example)
        chosen.append(candidates[steps[np.argmax(gaps[steps] >= _LARGE_GAP * gaps[steps].max())]])
    return chosen


def _after_starts(adapter: Adapter, whole_task: Task, starts: Sequence[tuple[int, Tokens]]) -> Task:
    """A task with an example for each of these, in which the start of an answer follows both prompts."""
    task = whole_task.subset([example for example, _ in starts])
    texts_of = Vocabulary(adapter).token_texts
    n_added = torch.tensor([[len(start)] for _, start in starts])
    clean, corrupt = (pad(prompts, (0, int(n_added.max()))) for prompts in (task.clean, task.corrupt))
    answers, token_texts = [], []
    for index, ((_, start), length) in enumerate(zip(starts, task.lengths.tolist(), strict=True)):
        for prompts in (clean, corrupt):
            prompts[index, length : length + len(start)] = torch.tensor(start, dtype=torch.long)
        answers.append(_next_tokens(task.full_answers[index], start))
        texts = task.token_texts[index]
        token_texts.append(texts | {name: [*texts[name], *texts_of(start)] for name in ("clean", "corrupt")})
    return task.copy_with(
        clean=clean,
        corrupt=corrupt,
        positions=task.positions + n_added,
        answers=torch.tensor([of_example.right[0] for of_example in answers]),
        wrong_answers=None if task.wrong_answers is None else torch.tensor([wrong[0] for _, wrong in answers]),
        full_answers=tuple(answers),
        token_texts=tuple(token_texts),
    )
