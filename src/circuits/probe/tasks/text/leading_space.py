"""Helps to decide whether an answer is tokenised with a leading space, as a new word, or continues its prompt.

" Mary" and "Mary" are different tokens, and users seldom type the space. After a letter, the writing system decides
(`starts_a_word`). After a digit or punctuation both are possible (`ambiguous_ending`): "from 1732 to 17" goes on with
"45", and "Answer:" with " 45". In that case the model is asked which form it finds likelier (`mean_logprob`).
"""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from circuits import memory
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.running import batching, memory_estimates, readout
from circuits.probe.tasks import answers
from circuits.probe.tasks.answers import Answers

# A letter or digit of a script that puts spaces between words. Chinese and Japanese do not.
_SPACED_SCRIPT = re.compile(r"[^\W\u3040-\u9fff]")


def ambiguous_ending(prompt: str) -> str | None:
    """Name a prompt's ending, as "a digit" or "':'", if an answer may follow it with or without a space.

    Return None if it ends in a letter or in white space.
    """
    last = prompt[-1]
    if last.isdigit():
        return "a digit"
    if last.isspace() or last.isalpha() or _is_combining_mark(last):
        return None
    return repr(last)


def starts_a_word(prompt: str, answer: str) -> bool:
    """Tell whether an answer needs a leading space, after a prompt whose ending is not ambiguous.

    It does if the prompt ends, and the answer starts, in a script that puts spaces between words.
    """
    ends_in_word = _SPACED_SCRIPT.match(prompt[-1]) or _is_combining_mark(prompt[-1])
    return bool(ends_in_word and _SPACED_SCRIPT.match(answer))


def _is_combining_mark(character: str) -> bool:
    """Tell whether a character belongs to the letter before it, as an accent or a Hindi vowel sign does."""
    return unicodedata.category(character).startswith("M")


@memory.retried_in_smaller_batches  # If memory runs out.
def mean_logprob(adapter: Adapter, prompts: Sequence[list[int]], prompt_answers: Sequence[Answers]) -> float:
    """Run the model, and return the log-probability of each prompt's right answers, averaged over the prompts.

    An answer of several tokens counts by the product of their probabilities, and a set of answers by the sum.
    `adapter` is our wrapper around the model.
    """
    # A row is a prompt followed by a prefix: all but the last token of an answer. One forward pass over it predicts
    # every token of that answer, and of each other answer whose own prefix is the start of this one.
    rows = answers.answer_rows([Answers(right=example.right, wrong=()) for example in prompt_answers])
    row_prompts = [prompts[example] for example in rows.example.tolist()]
    sequences = [torch.tensor([*prompt, *prefix]) for prompt, prefix in zip(row_prompts, rows.prefixes, strict=True)]
    # [row, step]: the position that predicts each token of an answer. A step is a token's place in its answer.
    positions = rows.positions(torch.tensor([len(prompt) for prompt in row_prompts]))

    def bytes_per_sequence(length: int) -> int:
        logits_and_logprobs = 2 * memory_estimates.logits_bytes(adapter, rows.n_steps)
        return memory_estimates.run_bytes(adapter, length) + logits_and_logprobs

    lengths = np.array([len(sequence) for sequence in sequences])
    answer_logprobs = torch.zeros(rows.kind.shape)  # [row, answer]
    for batch in batching.within_budget(adapter, lengths, bytes_per_sequence, memory_estimates.budget(adapter)):
        answer_tokens = rows.tokens[batch].to(adapter.device)  # [row, step, answer], -1 past an answer's end.
        request = readout.LogitRequest(positions[batch], answer_tokens.clamp(min=0), normalised=True)
        tokens = pad_sequence([sequences[row] for row in batch], batch_first=True)
        token_logprobs = readout.read(adapter, tokens, hooks=(), request=request).logits  # Runs the model.
        answer_logprobs[batch] = answers.logprob_of_answers(token_logprobs, answer_tokens).float().cpu()
    return float(rows.log_total_probability(answer_logprobs, answers.RIGHT).mean())
