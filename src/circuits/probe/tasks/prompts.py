"""From pairs of prompts in words to token ids."""

import re
import warnings
from dataclasses import dataclass
from functools import cache

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from circuits.errors import CircuitsError, CircuitsWarning, require
from circuits.probe.model.access import opened
from circuits.probe.model.loading import ModelLike
from circuits.probe.model.vocabulary import Vocabulary
from circuits.probe.tasks import pairs

# After a word, or punctuation that closes one, another word starts with a space. Chinese and Japanese have none.
_WORD_ENDS = re.compile(r"[^\W\u3040-\u9fff]|[.,;:!?)\]}%”=]")
_WORD_STARTS = re.compile(r"[^\W\u3040-\u9fff]")


@dataclass(frozen=True)
class Encoded:
    """Token ids by column, padded on the right, and each row's tokens as text."""

    ids: dict[str, Int[Tensor, "example token"]]
    last: Int[Tensor, "example 1"]
    rows: tuple[int, ...]
    spelled: tuple[dict[str, list[str]], ...]


def encode(model: ModelLike, rows: list[pairs.Row], verbatim: bool) -> Encoded:
    columns = pairs.COLUMNS if any(row.cells.get("wrong_answer", "").strip(" ") for row in rows) else pairs.REQUIRED
    with opened(model) as wiring:
        vocabulary = Vocabulary(wiring)
    vocabulary.pieces("")  # Refuses a model without a tokenizer once, and not in every row.

    examples, problems = [], []
    for row in rows:
        try:
            examples.append(_example(vocabulary, row, columns, verbatim))
        except CircuitsError as error:
            problems.append(f"row {row.number}: {error}")
    require(not problems, f"{len(problems)} of {len(rows)} pairs cannot be used. {'; '.join(problems)}")

    ids = {
        name: pad_sequence([torch.tensor(one[name]) for one in examples], True, vocabulary.start) for name in columns
    }
    last = torch.tensor([[len(one["clean"]) - 1] for one in examples])
    spell = cache(lambda token: vocabulary.spell([token])[0])
    spelled = ({name: [spell(token) for token in tokens] for name, tokens in one.items()} for one in examples)
    return Encoded(ids, last, tuple(row.number for row in rows), tuple(spelled))


def _ends_a_word(prompt: str) -> bool:
    """A straight quotation mark does so when it closes a pair."""
    last = prompt[-1]
    return prompt.count(last) % 2 == 0 if last in "\"'" else bool(_WORD_ENDS.match(last))


def _example(vocabulary: Vocabulary, row: pairs.Row, columns: tuple[str, ...], verbatim: bool) -> dict[str, list[int]]:
    require(row.problem is None, str(row.problem))
    typed = {name: row.cells.get(name, "") for name in columns}
    cells = typed if verbatim else {name: cell.strip(" \t\xa0") for name, cell in typed.items()}
    empty = [name for name in columns if not cells[name]]
    require(not empty, f"{' and '.join(empty)} {'is' if len(empty) == 1 else 'are'} empty")

    if not verbatim and (hidden := re.search("[\xa0\u200b\ufeff\x00\x1b]", "".join(cells.values()))):
        message = f"a prompt holds the invisible character {hidden[0]!r}, which changes its tokens"
        warnings.warn(message, CircuitsWarning, stacklevel=4)

    ids = {name: vocabulary.encode(cells[name]) for name in columns[:2]}
    clean, corrupt, context = len(ids["clean"]), len(ids["corrupt"]), vocabulary.wiring.n_ctx
    problems = []
    if clean != corrupt:
        problems.append(f"clean has {clean} tokens and corrupt {corrupt}{' (BOS included)' * vocabulary.has_bos}")
    elif not 0 < clean <= context:
        problems.append(f"the prompts have {clean} tokens, and the model's context is {context}")
    for name in columns[2:]:
        prompt, answer = cells["clean"], cells[name]
        if not verbatim:
            new_word = _ends_a_word(prompt) and bool(_WORD_STARTS.match(answer))
            if prompt[-1].isdigit() and typed[name][0].isdigit() and typed["clean"][-1] != " ":
                message = "a number after a number is read as a new word; if it continues the number, use verbatim"
                warnings.warn(message, CircuitsWarning, stacklevel=4)
            answer = " " * (new_word or typed[name].startswith(" ") or typed["clean"].endswith(" ")) + answer
        # In context, since some tokenizers mark the start of any text as the start of a word.
        together = vocabulary.encode(prompt + answer)
        ids[name] = (together[:clean] == ids["clean"] and together[clean:]) or vocabulary.pieces(answer)
        if len(ids[name]) != 1:
            problems.append(
                f"{name} {answer!r} is {len(ids[name])} tokens, {list(vocabulary.spell(ids[name]))}, not one"
            )
    if ids["answer"] == ids.get("wrong_answer"):
        problems.append("answer and wrong_answer are the same")
    require(not problems, ", and ".join(problems))
    return ids
