"""Which of a file's columns hold the prompts and the answers. Where two readings would differ, the user is asked."""

import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from circuits.errors import CircuitsError, CircuitsWarning, require
from circuits.probe.tasks.files import cells
from circuits.probe.tasks.files.cells import key

Columns = Mapping[str, str | None]  # From our names to the file's. None says that the file has no such column.
Values = Mapping[str, list[Any]]  # Each column's cells that are not empty.
OURS = ("clean", "corrupt", "answer", "wrong_answer", "answer_id", "wrong_answer_id")
WRONG_ANSWERS = {"wrong_answer", "wrong_answer_id"}
# Ours first, then those of EAP-IG, auto-circuit and feature-circuits. For each role, the first one present is taken.
_KNOWN = {
    "clean": ("clean", "clean_prefix"),
    "corrupt": ("corrupt", "corrupted", "patch_prefix"),
    "answer": ("answer", "answers", "clean_answer"),
    "answer_id": ("answer_id", "clean_answer_idx", "correct_idx"),
    "wrong_answer": ("wrong_answer", "wrong_answers", "patch_answer"),
    "wrong_answer_id": ("wrong_answer_id", "corrupted_answer_idx", "incorrect_idx"),
}
# These patterns never choose a column. They only decide what is asked, and what the question suggests.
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
_MOST_CHOICES = 26


def count_known(names: Iterable[str]) -> int:
    known = {key(name) for usual in _KNOWN.values() for name in usual}
    return sum(key(name) in known for name in names)


def checked(columns: object) -> dict[str, str | None]:
    """The user's mapping, under our own spelling of our names."""
    require(isinstance(columns, Mapping | None), 'columns maps our names to the file\'s, as in {"answer": "capital"}')
    mapping, names = {}, {key(name): name for name in OURS}
    for ours, theirs in dict(columns or {}).items():  # type: ignore[call-overload]
        require(
            key(ours) in names,
            f"columns maps our names ({', '.join(OURS)}) to the file's, and {ours!r} is none of ours",
        )
        mapping[names[key(ours)]] = None if theirs in (None, "") else str(theirs)
    for text in ("answer", "wrong_answer"):
        require(not (mapping.get(text) and mapping.get(f"{text}_id")), f"give {text} or {text}_id, not both")
    return mapping


def has_every_role(names: Iterable[str], columns: Columns) -> bool:
    """Whether columns of these names give both prompts and an answer. One that is mapped may lie inside another."""
    present = {key(name) for name in names}
    mapped = {key(theirs) for theirs in columns.values() if theirs}
    if not all(name in present or name.partition(".")[0] in present for name in mapped):
        return False
    return not _missing(_chosen(present, columns))


def resolve(values: Values, columns: Columns, source: str) -> dict[str, str]:
    """For each of our names that the file has, the `key` of its column."""
    names = {key(name): name for name in values if key(name)}
    for theirs in filter(None, columns.values()):
        require(key(theirs) in names, f"{source} has no column {_shown([theirs])}; it has {_shown(names.values())}")
    chosen = _chosen(set(names), columns)
    require(
        chosen.get("answer_id") != "correctidx" or "answer_id" in columns or "incorrectidx" in names,
        f"correct_idx in {source} may be a token id or a value such as a year. If it is the answer's id, say so "
        f"with {_as_options({'answer_id': 'correct_idx'})}",
    )
    if missing := _missing(chosen):
        unused = {name: values[name] for name in names.values() if key(name) not in chosen.values()}
        raise CircuitsError(
            f"{source} has no header row with {' and '.join(missing)}. Its columns are {_shown(names.values())}. "
            f"Name the ones to use, as in {_as_options(_suggested(missing, unused))}"
        )
    # A column of wrong answers that is empty in every row is no column.
    chosen = {ours: theirs for ours, theirs in chosen.items() if ours not in WRONG_ANSWERS or values[names[theirs]]}
    if not WRONG_ANSWERS & {*chosen, *columns}:
        _ask_about_wrong_answers(values, chosen, columns)
    return chosen


def mention_unused(values: Values, chosen: Mapping[str, str]) -> list[str]:
    """Warns of columns that look like answers and are not used, and gives the same as a note."""
    used = {name.partition(".")[0] for name in chosen.values()}
    unused = [name for name in values if values[name] and key(name) not in used and "." not in name]
    suspects = [name for name in unused if _LIKE_A_WRONG_ANSWER.search(key(name)) or _LIKE_AN_ANSWER.search(key(name))]
    if not suspects:
        return []
    note = f"not used, though the name suggests an answer: {_shown(suspects)}"
    warnings.warn(note, CircuitsWarning, stacklevel=4)
    return [note]


def _chosen(present: set[str], columns: Columns) -> dict[str, str]:
    chosen = {ours: key(theirs) for ours, theirs in columns.items() if theirs}
    for ours, usual in _KNOWN.items():
        role = ours.removesuffix("_id")
        free = [key(name) for name in usual if key(name) in present and key(name) not in chosen.values()]
        if free and not {role, f"{role}_id"} & {*chosen, *columns}:
            chosen[ours] = free[0]
    return chosen


def _missing(chosen: Mapping[str, str]) -> list[str]:
    return [role for role in ("clean", "corrupt", "answer") if not {role, f"{role}_id"} & set(chosen)]


def _ask_about_wrong_answers(values: Values, chosen: Mapping[str, str], columns: Columns) -> None:
    """Refuses a file that may hold wrong answers which were not named. With them, the metric would be another."""
    for name, column in values.items():
        used = any(key(name) == theirs or key(name).startswith(f"{theirs}.") for theirs in chosen.values())
        holds_answers = column and not isinstance(cells.parsed(column[0]), Mapping)
        if holds_answers and not used and _LIKE_A_WRONG_ANSWER.search(key(name)):
            role = _answer_role("wrong_answer", name, values)
            take = f"use {_as_options({role: name})}" if role else "write it as text and call it wrong_answer"
            raise CircuitsError(
                f"the column {_shown([name])} may hold wrong answers. If so, {take}"
                f"{', or call it wrong_answer' if role == 'wrong_answer' else ''}. "
                f"If not, use {_as_options({'wrong_answer': None})}"
            )
    if chosen.get("answer") == "answers" and "answer" not in columns:
        name = next(name for name in values if key(name) == "answers")
        lists = [cells.parsed(cell) for cell in values[name]]
        require(
            not lists or not all(isinstance(answers, list | tuple) and len(answers) == 2 for answers in lists),
            f"every row has two {name}. If they are the right and the wrong one, use "
            f"{_as_options({'answer': f'{name}.0', 'wrong_answer': f'{name}.1'})}. If both are right, use "
            f"{_as_options({'answer': name})}",
        )


def _suggested(missing: list[str], unused: Values) -> dict[str, str | None]:
    """A column for each missing role, where exactly one has a fitting name and fitting cells; else "NAME"."""
    left = {name: column for name, column in unused.items() if name.isprintable() and len(name) < 60}
    suggested: dict[str, str | None] = {}

    def take(role: str, candidates: Mapping[str, str]) -> None:
        """`candidates` maps each column that fits to our name for it."""
        name, ours = next(iter(candidates.items())) if len(candidates) == 1 else ("NAME", role)
        suggested[ours] = name
        left.pop(name, None)

    def named(pattern: re.Pattern[str], but_not: re.Pattern[str]) -> list[str]:
        return [name for name in left if pattern.search(key(name)) and not but_not.search(key(name))]

    for role, pattern, other in (
        ("corrupt", _LIKE_A_CORRUPT_PROMPT, _LIKE_AN_ANSWER),
        ("clean", _LIKE_A_CLEAN_PROMPT, _LIKE_A_CORRUPT_PROMPT),
    ):
        if role in missing:
            take(role, {name: role for name in named(pattern, other) if _are_prompts(left[name])})
    if "answer" in missing:
        roles = {name: _answer_role("answer", name, unused) for name in named(_LIKE_AN_ANSWER, _LIKE_A_WRONG_ANSWER)}
        take("answer", {name: role for name, role in roles.items() if role})
    return {ours: suggested[ours] for ours in OURS if ours in suggested}


def _are_prompts(column: list[Any]) -> bool:
    """Whether the cells are text or chats, and neither numbers nor templates that are still to be filled."""

    def is_prompt(cell: Any) -> bool:
        cell = cells.parsed(cell)
        is_text = isinstance(cell, str) and not _is_number(cell) and not re.search(r"\{\w*\}", cell)
        return is_text or cells.is_conversation(cell)

    return bool(column) and all(map(is_prompt, column))


def _answer_role(role: str, name: str, values: Values) -> str | None:
    """`role` if the column holds answers as text, that with "_id" if it holds token ids, and None if it is in doubt.

    A row's number, a dict, and the letter or number of a choice are no answers.
    """
    items = [item for cell in map(cells.parsed, values[name]) for item in (cell if isinstance(cell, list) else [cell])]
    if not items or not all(type(item) in (str, int) for item in items) or _LIKE_A_ROW_NUMBER.fullmatch(key(name)):
        return None
    has_choices = any(_LIKE_CHOICES.search(key(other)) for other in values)
    if not all(map(_is_number, items)):
        is_letter = all(re.fullmatch(r"\s*\(?[A-Za-z]\)?\.?\s*", str(item)) for item in items)
        may_be_a_key = has_choices or re.search("key|label|letter", key(name)) or len(items) > 1
        return None if is_letter and may_be_a_key else role
    numbers = [int(item) for item in items]
    counts_rows = len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    picks_a_choice = max(numbers) < _MOST_CHOICES and (has_choices or len(numbers) > 1)
    is_named_as_ids = key(name).endswith(("idx", "id", "ids"))
    return f"{role}_id" if is_named_as_ids and not counts_rows and not picks_a_choice else None


def _is_number(cell: Any) -> bool:
    return bool(re.fullmatch(r"\s*-?[0-9]{1,9}\s*", str(cell)))


def _as_options(mapping: Columns) -> str:
    """A mapping as Python and the command line take it."""
    flags = [word for ours, theirs in mapping.items() for word in ("--column", f"{ours}={theirs or ''}")]
    return f"columns={dict(mapping)} or {shlex.join(flags)}"


def _shown(names: Iterable[object], most: int = 24) -> str:
    quoted = [repr(str(name)[:40]) for name in names]
    if len(quoted) > most:
        return f"{', '.join(quoted[:most])} and {len(quoted) - most} more"
    return ", ".join(quoted) or "none"
