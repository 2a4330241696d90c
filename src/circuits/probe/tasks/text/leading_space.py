"""Whether an answer starts a new word, or continues its prompt."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from circuits import memory
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running import memory_estimates, readout
from circuits.probe.model.running.batching import by_length
from circuits.probe.tasks import answers
from circuits.probe.tasks.answers import Answers

_SPACED_SCRIPT = re.compile(r"[^\W\u3040-\u9fff]")  # Chinese and Japanese have no spaces.
MOST_ROWS = 256


def open_ending(prompt: str) -> str | None:
    """The kind of ending, if both readings are possible after it."""
    last = prompt[-1]
    if last.isdigit():
        return "a digit"
    return None if last.isspace() or unicodedata.category(last)[0] in "LM" else repr(last)


def starts_a_word(prompt: str, answer: str) -> bool:
    """After a letter."""
    letter = _SPACED_SCRIPT.match(prompt[-1]) or unicodedata.category(prompt[-1])[0] == "M"
    return bool(letter and _SPACED_SCRIPT.match(answer))


@memory.retried_in_smaller_batches
def likelihood(adapter: Adapter, prompts: Sequence[list[int]], examples: Sequence[Answers]) -> float:
    """The mean log-probability of the right answers."""
    rows = answers.answer_rows([Answers(example.right, ()) for example in examples])
    whole = [
        torch.tensor([*prompts[owner], *tail]) for owner, tail in zip(rows.owner.tolist(), rows.tails, strict=True)
    ]
    last = torch.tensor([len(prompt) - 1 for prompt in prompts])[rows.owner]
    positions, found = answers.read_at(last, rows.tails, rows.tokens.shape[1]), torch.zeros(rows.side.shape)

    def bytes_for(length: int) -> int:
        return memory_estimates.run_bytes(adapter, length) + 2 * memory_estimates.logits_bytes(
            adapter, positions.shape[1]
        )

    lengths, budget = np.array([len(tokens) for tokens in whole]), memory_estimates.budget(adapter)
    memory_estimates.require_room(adapter, bytes_for(int(lengths.max())), int(lengths.max()))
    for chosen in by_length(adapter, lengths, lambda length: budget // bytes_for(length)):
        tokens = rows.tokens[chosen].to(adapter.device)
        wanted = readout.LogitRequest(positions[chosen], tokens.clamp(min=0), normalised=True)
        read = readout.read(adapter, pad_sequence([whole[row] for row in chosen], batch_first=True), (), wanted)
        found[chosen] = answers.summed(read.logits, tokens).float().cpu()
    return float(rows.total(found, answers.RIGHT).mean())
