"""Converts one row of a task's file to a `PromptPair`, or says in a `BadRow` what is wrong with it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from circuits.errors import CircuitsError
from circuits.probe.tasks.files import cells, pair_columns, token_ids
from circuits.probe.tasks.files.cells import MAX_CHARACTERS, key

Prompt = str | list[dict[str, Any]] | tuple[int, ...]  # Text, chat messages, or token ids.
Answer = str | int  # Text, or a token's id.
NamedCells = list[tuple[str, Any]]  # A row's cells with their columns' names. A name may come twice.

POSITIONS_KEY = key("word_idxs")  # In auto-circuit's files, this entry names token positions, as in {"S2": 10}.
# "1,234", "1 234" and "1.000" may each be one id with a thousands separator, or else two ids or a float.
_THOUSANDS_SEPARATOR = re.compile(r"[1-9]\d{0,2}[, \xa0\u202f]\d{3}|[1-9]\d{0,2}\.000")
# What stands around ids that were printed into a cell, as in "tensor([1, 2])" or "[np.int64(1), np.int64(2)]".
_AROUND_IDS = re.compile(r"tensor|array|np\.int\d\d|[\[\](){},;]")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,9}(\.0*)?")  # Pandas writes 12 as "12.0" in a column that has a gap.


class BadRow(CircuitsError):
    """A row cannot be used.

    `kind` is the reason without this row's details, by which a summary counts bad rows. By default it is the message.
    """

    def __init__(self, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind or message


@dataclass(frozen=True)
class PromptPair:
    """A clean and a corrupt prompt with their answers, not yet tokenised."""

    number: int  # Of its row in the file, from 1.
    clean: Prompt
    corrupt: Prompt
    right: tuple[Answer, ...]
    wrong: tuple[Answer, ...]  # Empty if the file has no wrong answers.
    named_positions: dict[str, int]  # Counted without BOS. Negative ones count from the end.
    attention_mask: Any = None  # The row's cell of that name. It holds for both prompts, if they are token ids.


def parse_row(number: int, row: NamedCells, column_keys: Mapping[str, str]) -> PromptPair:
    """Convert a row's cells to a pair of prompts, or raise `BadRow`.

    `column_keys` gives, for each role ("clean", "answer_id" and so on), the `key` of its column: the name in lower
    case, without spaces, hyphens and underscores. A role is what a column is used as.
    """
    keyed_cells = [(key(name), cell) for name, cell in row if cell is not None]
    cells_by_key = dict(keyed_cells)
    if len(cells_by_key) < len(keyed_cells):  # Some name comes twice, which matters only if that column is used.
        all_keys = [column_key for column_key, _ in keyed_cells]
        if any(all_keys.count(column_key) > 1 for column_key in column_keys.values()):
            raise BadRow("a column is named twice")

    cells_by_role = {role: cells_by_key.get(column_key) for role, column_key in column_keys.items()}
    empty_roles = [role for role in pair_columns.ROLES if role in cells_by_role and cells.is_empty(cells_by_role[role])]
    if empty_roles:
        verb = "is" if len(empty_roles) == 1 else "are"
        raise BadRow(f"{' and '.join(empty_roles)} {verb} empty")

    # Next to prompts that are lists of ids, a number is an id also in the column `answer`.
    numbers_are_ids = token_ids.is_sequence(cells_by_role["clean"])
    right = _parse_answers("answer", cells_by_role, numbers_are_ids=numbers_are_ids)
    wrong = _parse_answers("wrong_answer", cells_by_role, numbers_are_ids=numbers_are_ids)
    named_positions = _parse_named_positions(cells_by_key.get(POSITIONS_KEY))
    attention_mask = cells_by_key.get(key(token_ids.MASK_COLUMN))
    clean = _parse_prompt("clean", cells_by_role["clean"], attention_mask)
    corrupt = _parse_prompt("corrupt", cells_by_role["corrupt"], attention_mask)
    if isinstance(clean, tuple) != isinstance(corrupt, tuple):
        raise BadRow("only one of the prompts is token ids")
    return PromptPair(number, clean, corrupt, right, wrong, named_positions, attention_mask)


def with_text_as_ids(pair: PromptPair) -> PromptPair:
    """Read a pair's text as token ids that are written out, which is all that a model without a tokenizer can do."""

    def prompt_ids(role: str, prompt: Prompt) -> Prompt:
        return prompt if isinstance(prompt, tuple) else _parse_prompt_ids(role, prompt, pair.attention_mask)

    def answer_ids(role: str, answers: tuple[Answer, ...]) -> tuple[Answer, ...]:
        return tuple(_parse_integer(role, answer) for answer in answers)

    return replace(
        pair,
        clean=prompt_ids("clean", pair.clean),
        corrupt=prompt_ids("corrupt", pair.corrupt),
        right=answer_ids("answer", pair.right),
        wrong=answer_ids("wrong_answer", pair.wrong),
    )


def _parse_prompt_ids(role: str, cell: Any, attention_mask: Any) -> tuple[int, ...]:
    """Return the ids of a prompt, which are one sequence or a batch of one, without their padding."""
    try:
        sequences = token_ids.documents_of_cell(role, cell, attention_mask)
    except CircuitsError as error:
        raise BadRow(str(error), kind=f"{role} is no sequence of token ids") from error
    if len(sequences) != 1:
        raise BadRow(f"{role} must be one sequence of token ids")
    return tuple(sequences[0])


def _parse_prompt(role: str, cell: Any, attention_mask: Any) -> Prompt:
    """Return a list of numbers as token ids, a list of dicts with a "role" as chat messages, and else text."""
    if token_ids.is_sequence(cell) or token_ids.is_batch(cell):
        return _parse_prompt_ids(role, cell, attention_mask)
    # `parse_literal` turns a list or dict that was written as text back into one, and leaves any other cell as it is.
    messages = cells.parse_literal(cell)
    if isinstance(messages, list | tuple) and all(isinstance(item, Mapping) and "role" in item for item in messages):
        return [
            {**message, "content": require_text(f"a message of {role}", message.get("content"))} for message in messages
        ]
    return require_text(role, cell)


def _parse_answers(role: str, cells_by_role: Mapping[str, Any], *, numbers_are_ids: bool) -> tuple[Answer, ...]:
    """Return a row's right or wrong answers, as token ids or as text. A cell holds one answer or a list of them.

    `role` is "answer" or "wrong_answer". The result is empty if the file has no column for it.
    """
    id_role = f"{role}_id"
    if id_role in cells_by_role:
        return _parse_ids(id_role, cells_by_role[id_role])
    if role not in cells_by_role:
        return ()
    cell = cells_by_role[role]
    if numbers_are_ids and (token_ids.is_number(cell) or token_ids.is_sequence(cell)):
        return _parse_ids(role, cell)
    answers = []
    for answer in _as_items(cells.parse_literal(cell)):
        if type(answer) is int:
            raise BadRow(f"{role} must be text (token ids go under {id_role})")
        answers.append(require_text(role, answer))
    return tuple(answers)


def _parse_ids(role: str, cell: Any) -> tuple[int, ...]:
    """Return the token ids in a cell: a number, a list, an array, or any of those printed as text."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, str):
        if _THOUSANDS_SEPARATOR.fullmatch(cell.strip()):
            raise BadRow(
                f"{role} {cell.strip()!r} may have a thousands separator: write one id without it, and a set in [ ]",
                kind="an id may have a thousands separator",
            )
        numbers = _AROUND_IDS.sub(" ", cell).split()
        if numbers:  # Otherwise the cell stays as it is, for the error to quote.
            cell = numbers
    return tuple(_parse_integer(role, item) for item in _as_items(cell))


def _parse_named_positions(cell: Any) -> dict[str, int]:
    positions = cells.parse_literal(cell)
    if not positions:
        return {}
    if not isinstance(positions, Mapping):
        raise BadRow("word_idxs must map names to positions")
    return {
        str(name): _parse_integer("word_idxs", position) for name, position in positions.items() if position is not None
    }


def _as_items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def require_text(what: str, cell: Any) -> str:
    """Return the cell if it is a string that a tokenizer can take."""
    if not isinstance(cell, str):
        raise BadRow(f"{what} must be text")
    if len(cell) > MAX_CHARACTERS:
        raise BadRow(f"{what} is longer than the limit of {MAX_CHARACTERS:,} characters")
    if cells.LONE_SURROGATE.search(cell):
        raise BadRow(f"{what} holds half of a character (a lone surrogate)")
    return cell


def _parse_integer(what: str, item: Any) -> int:
    """Return a whole number of up to 9 digits, which may be given as 12, 12.0, "12" or "12.0"."""
    if isinstance(item, Integral) and not isinstance(item, bool) and abs(int(item)) < 10**9:
        return int(item)
    if isinstance(item, str | float) and _WHOLE_NUMBER.fullmatch(str(item).strip()):
        return int(float(item))
    message = f"{what} must be whole numbers of up to 9 digits"
    if isinstance(item, str):
        message += f", not {item[:20]!r}"
    raise BadRow(message, kind=f"{what} must be whole numbers")
