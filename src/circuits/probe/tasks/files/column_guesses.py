"""Guesses, from its name and its cells, whether a column of a task's file holds prompts or answers.

A guess never chooses a column. It only decides what the user is asked, and which columns the question suggests. What a
column would be used as is called its role: `clean`, `corrupt`, `answer` or `wrong_answer`, or one of the last two with
`_id` if it holds token ids.
"""

import re
from collections.abc import Mapping
from typing import Any

from circuits.probe.tasks.files import cells, token_ids
from circuits.probe.tasks.files.cells import key

CellsByColumn = Mapping[str, list[Any]]  # Each column's cells that are not empty, under its name in the file.

# These are matched against a name's `key`, which is in lower case and without spaces, hyphens and underscores.
_LIKE_A_WRONG_ANSWER = re.compile(
    "wrong|incorrect|distractor|foil|"
    "(corrupt|patch|counterfactual|^cf|^alt|false|bad|neg|other).{0,9}(answer|target|label|completion)|"
    "(answer|target|label|completion).{0,3}(corrupt|counterfactual|cf$|alt|false|bad|neg)"
)
_LIKE_AN_ANSWER = re.compile("answer|correct|target|label|gold|completion|idx$|tokenid")
_LIKE_A_CORRUPT_PROMPT = re.compile("corrupt|counterfactual|patch|bad|source")
_LIKE_A_CLEAN_PROMPT = re.compile("prompt|prefix|good|sentence|text|input|base")
_LIKE_A_ROW_NUMBER = re.compile(r"(row|case|example|sample|question|template|prompt|pair|item)?(idx|index|id)")
_LIKE_CHOICES = re.compile("choice|option")
_LIKE_A_CHOICE_KEY = re.compile("key|label|letter")

_CHOICE_LETTER = re.compile(r"\s*\(?[A-Za-z]\)?\.?\s*")  # A cell such as "B", "(b)" or "B.".
_TEMPLATE_SLOT = re.compile(r"\{\w*\}")  # As in "The capital of {} is".
_MAX_CHOICES = 26  # A multiple-choice question has at most a choice for each letter.
_NAME_LIMIT = 60  # Characters. A name of this length is probably a cell of a file without a header.
_PLACEHOLDER = "NAME"  # It is suggested where no column fits, or several do.


def is_named_like_answer(name: str) -> bool:
    return bool(_LIKE_AN_ANSWER.search(key(name)))


def is_named_like_wrong_answer(name: str) -> bool:
    return bool(_LIKE_A_WRONG_ANSWER.search(key(name)))


def suggest_columns(missing_roles: list[str], unused: CellsByColumn) -> dict[str, str]:
    """Suggest a column for each missing role: the only unused one whose name and cells fit, or else "NAME".

    For a missing `answer`, the suggestion stands under `answer_id` if the column seems to hold token ids.
    """
    available = [name for name in unused if name.isprintable() and len(name) < _NAME_LIMIT]
    suggestions = {}

    def available_names(like: re.Pattern[str], unlike: re.Pattern[str]) -> list[str]:
        return [name for name in available if like.search(key(name)) and not unlike.search(key(name))]

    for role, like, unlike in (
        ("corrupt", _LIKE_A_CORRUPT_PROMPT, _LIKE_AN_ANSWER),
        ("clean", _LIKE_A_CLEAN_PROMPT, _LIKE_A_CORRUPT_PROMPT),
    ):
        if role not in missing_roles:
            continue
        candidates = [name for name in available_names(like, unlike) if _holds_prompts(unused[name])]
        if len(candidates) == 1:
            suggestions[role] = candidates[0]
            available.remove(candidates[0])
        else:
            suggestions[role] = _PLACEHOLDER

    if "answer" in missing_roles:
        answer_candidates = []
        for name in available_names(like=_LIKE_AN_ANSWER, unlike=_LIKE_A_WRONG_ANSWER):
            fitting_role = answer_role("answer", name, unused)
            if fitting_role is not None:
                answer_candidates.append((fitting_role, name))
        role, name = answer_candidates[0] if len(answer_candidates) == 1 else ("answer", _PLACEHOLDER)
        suggestions[role] = name
    return suggestions


def _holds_prompts(column: list[Any]) -> bool:
    """Tell whether every cell is a conversation, token ids, or text that is no number and no template with a slot."""

    def is_prompt(cell: Any) -> bool:
        value = cells.parse_literal(cell)
        if isinstance(value, str):
            return not _is_integer(value) and not _TEMPLATE_SLOT.search(value)
        return cells.is_conversation(value) or token_ids.is_sequence(cell)

    return bool(column) and all(is_prompt(cell) for cell in column)


def answer_role(text_role: str, name: str, cells_by_column: CellsByColumn) -> str | None:
    """Return `text_role` if the column `name` seems to hold answers as text, or that with "_id" if as token ids.

    `text_role` is "answer" or "wrong_answer". A cell that is a list, or a list written as text, counts by its items.
    Return None if the column may hold something else: row numbers, dicts, or the letter or number of the right choice
    in a multiple-choice question. Whole numbers count as ids only if the name ends in "idx", "id" or "ids".
    """
    items = []
    for cell in cells_by_column[name]:
        value = cells.parse_literal(cell)
        items += value if isinstance(value, list) else [value]
    if not items or not all(_is_text_or_int(item) for item in items) or _LIKE_A_ROW_NUMBER.fullmatch(key(name)):
        return None
    # A lone letter or small number may be a true answer. It more likely picks a choice if the file has a column of
    # choices, or if the column has several items and all are letters or all are small numbers.
    may_be_multiple_choice = len(items) > 1 or any(_LIKE_CHOICES.search(key(other)) for other in cells_by_column)

    if not all(_is_integer(item) for item in items):
        are_letters = all(_CHOICE_LETTER.fullmatch(str(item)) for item in items)
        if are_letters and (may_be_multiple_choice or _LIKE_A_CHOICE_KEY.search(key(name))):
            return None
        return text_role

    numbers = [int(item) for item in items]
    counts_rows = len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    picks_a_choice = may_be_multiple_choice and max(numbers) < _MAX_CHOICES
    if key(name).endswith(("idx", "id", "ids")) and not counts_rows and not picks_a_choice:
        return f"{text_role}_id"
    return None


def _is_text_or_int(item: Any) -> bool:
    return isinstance(item, str) or type(item) is int


def _is_integer(cell: Any) -> bool:
    return bool(re.fullmatch(r"\s*-?[0-9]{1,9}\s*", str(cell)))
