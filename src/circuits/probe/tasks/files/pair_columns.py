"""Decides which columns of a task's file hold the prompts and the answers.

A column's *role* is what it is used as: `clean`, `corrupt`, `answer` or `wrong_answer`, or `answer_id` or
`wrong_answer_id` for answers that are token ids. A column gets a role in one of two ways:

1. The user names it, as in `columns={"answer": "capital"}`.
2. It has that role's name, or the name that EAP-IG, auto-circuit or feature-circuits gives to it.

Nothing else is guessed. Where a role is missing, or two readings would give different numbers, the error says what to
pass. Names are compared by their `key`, which is in lower case and without spaces, hyphens and underscores.

The entries of a cell that is a dict or a list are *nested* columns, such as `flip.prompt` in `flip` or `answers.0` in
`answers`. `cells_by_column` has both the outer and the nested columns, by name, each with its cells that are not empty.
So a column that is empty in every row has an empty list. `assigned` maps each role to the key of its column.
"""

import shlex
from collections.abc import Collection, Iterable, Mapping

from circuits.errors import CircuitsError, require, warn
from circuits.probe.tasks.files import cells, column_guesses
from circuits.probe.tasks.files.cells import key
from circuits.probe.tasks.files.column_guesses import CellsByColumn

# The user's choice of a column for some roles. None says that the file has no column for that role, as text or as ids:
# {"wrong_answer_id": None} also keeps a column named `wrong_answer` from being used, and the reverse.
Columns = Mapping[str, str | None]
ROLES = ("clean", "corrupt", "answer", "wrong_answer", "answer_id", "wrong_answer_id")
_REQUIRED_ROLES = ("clean", "corrupt", "answer")
_WRONG_ANSWER_ROLES = ("wrong_answer", "wrong_answer_id")
# The names that give a column a role. The first that a file has is taken, and answers as text go before ids.
_STANDARD_NAMES = {
    "clean": ("clean", "clean_prefix"),
    "corrupt": ("corrupt", "corrupted", "patch_prefix"),
    "answer": ("answer", "answers", "clean_answer"),
    "answer_id": ("answer_id", "clean_answer_idx", "correct_idx"),
    "wrong_answer": ("wrong_answer", "wrong_answers", "patch_answer"),
    "wrong_answer_id": ("wrong_answer_id", "corrupted_answer_idx", "incorrect_idx"),
}
_MAX_NAMES_SHOWN = 24  # In a message, which has to stay readable for a file of hundreds of columns.


def count_standard_names(names: Iterable[str]) -> int:
    """Count the names that would give a column a role without the user's help."""
    standard_keys = {key(name) for names_of_role in _STANDARD_NAMES.values() for name in names_of_role}
    return len([name for name in names if key(name) in standard_keys])


def validate(columns: object) -> dict[str, str | None]:
    """Check the user's `columns` argument, and return it with each role spelled as in `ROLES`."""
    require(isinstance(columns, Mapping | None), 'columns maps our names to the file\'s, as in {"answer": "capital"}')
    roles_by_key = {key(role): role for role in ROLES}
    validated: dict[str, str | None] = {}
    for role, name in dict(columns or {}).items():  # type: ignore[call-overload]
        require(
            key(role) in roles_by_key,
            f"columns maps our names ({', '.join(ROLES)}) to the file's, and {role!r} is none of ours",
        )
        validated[roles_by_key[key(role)]] = None if name in (None, "") else str(name)
    for role in ("answer", "wrong_answer"):
        require(not (validated.get(role) and validated.get(f"{role}_id")), f"give {role} or {role}_id, not both")
    return validated


def has_required_roles(names: Iterable[str], columns: Columns) -> bool:
    """Tell whether a file with these column names has both prompts, an answer, and each column that the user named.

    For a nested column such as `flip.prompt`, it is enough that `flip` is among the names.
    """
    present_keys = {key(name) for name in names}
    for name in columns.values():
        if name and key(name) not in present_keys and _outer_name(key(name)) not in present_keys:
            return False
    return not _missing_roles(_assign_roles(present_keys, columns))


def resolve(cells_by_column: CellsByColumn, columns: Columns, file_name: str) -> dict[str, str]:
    """Return the `key` of the column for each role that the file has, or raise an error that says what to pass."""
    names_by_key = {key(name): name for name in cells_by_column if key(name)}
    all_names = quote_names(names_by_key.values())
    for name in columns.values():
        if name:
            require(key(name) in names_by_key, f"{file_name} has no column {quote_names([name])}; it has {all_names}")
    assigned = _assign_roles(names_by_key, columns)

    # EAP-IG's files have token ids in `correct_idx` and `incorrect_idx`. But its file for the greater-than task has no
    # `incorrect_idx`, and there `correct_idx` holds years.
    if assigned.get("answer_id") == key("correct_idx") and "answer_id" not in columns:
        require(
            key("incorrect_idx") in names_by_key,
            f"correct_idx in {file_name} may be a token id or a value such as a year. If it is the answer's id, say so "
            f"with {_format_option({'answer_id': 'correct_idx'})}",
        )

    missing_roles = _missing_roles(assigned)
    if missing_roles:
        unused = {name: cells_by_column[name] for name in names_by_key.values() if key(name) not in assigned.values()}
        guesses = column_guesses.suggest_columns(missing_roles, unused)
        suggestion = {role: guesses[role] for role in ROLES if role in guesses}
        message = (
            f"{file_name} has no header row with {' and '.join(missing_roles)}. Its columns are {all_names}. "
            f"Name the ones to use, as in {_format_option(suggestion)}"
        )
        if "corrupt" in missing_roles:
            message += ". Rows without a corrupt prompt need a template: Task.from_template, or --clean and --answer"
        raise CircuitsError(message)

    # A column of wrong answers that is empty in every row counts as absent.
    for role in _WRONG_ANSWER_ROLES:
        if role in assigned and not cells_by_column[names_by_key[assigned[role]]]:
            del assigned[role]

    # Wrong answers change the default metric, so they must not be overlooked, unless the user said there are none.
    if not _has_role("wrong_answer", [*assigned, *columns]):
        _require_no_unused_wrong_answers(cells_by_column, assigned)
        if assigned.get("answer") == "answers" and "answer" not in columns:
            _require_answers_are_not_pairs(cells_by_column)
    return assigned


def warn_of_unused_answers(cells_by_column: CellsByColumn, assigned: Mapping[str, str]) -> list[str]:
    """Warn of columns that are named like answers and have no role, and return the warning, if any, as a note."""
    # Only outer columns are reported. One counts as used if it has a role, or if a column nested in it has one.
    used_outer_keys = {_outer_name(column_key) for column_key in assigned.values()}
    overlooked = []
    for name, filled_cells in cells_by_column.items():
        is_nested = "." in name
        if not filled_cells or key(name) in used_outer_keys or is_nested:
            continue
        if column_guesses.is_named_like_wrong_answer(name) or column_guesses.is_named_like_answer(name):
            overlooked.append(name)
    if not overlooked:
        return []
    note = f"not used, though the name suggests an answer: {quote_names(overlooked)}"
    warn(note)
    return [note]


def _outer_name(name: str) -> str:
    """Return the column that holds a nested one: "flip" for "flip.prompt"."""
    return name.partition(".")[0]


def _has_role(role: str, roles: Collection[str]) -> bool:
    """Tell whether a role is among these, either as text ("answer") or as token ids ("answer_id")."""
    text_role = role.removesuffix("_id")
    return text_role in roles or f"{text_role}_id" in roles


def _assign_roles(present_keys: Collection[str], columns: Columns) -> dict[str, str]:
    """Return the `key` of a column for each role: the user's choice, or else an unused column of a standard name."""
    assigned = {role: key(name) for role, name in columns.items() if name}
    for role, standard_names in _STANDARD_NAMES.items():
        if _has_role(role, assigned) or _has_role(role, columns):
            continue
        for column_key in map(key, standard_names):
            if column_key in present_keys and column_key not in assigned.values():
                assigned[role] = column_key
                break
    return assigned


def _missing_roles(assigned: Mapping[str, str]) -> list[str]:
    return [role for role in _REQUIRED_ROLES if not _has_role(role, assigned)]


def _require_no_unused_wrong_answers(cells_by_column: CellsByColumn, assigned: Mapping[str, str]) -> None:
    """Refuse a file with a column such as `distractor`, which has no role and may hold wrong answers."""
    for name, filled_cells in cells_by_column.items():
        if not filled_cells or not column_guesses.is_named_like_wrong_answer(name):
            continue
        # Nested columns are checked too. A column counts as used if it has a role, or is nested in one that has.
        is_used = any(key(name) == used or key(name).startswith(f"{used}.") for used in assigned.values())
        # A column of dicts is passed over, since this loop meets each of their entries as a nested column.
        if is_used or isinstance(cells.parse_literal(filled_cells[0]), Mapping):
            continue
        # "wrong_answer" if the cells look like text, "wrong_answer_id" if like token ids, and None if like neither.
        role = column_guesses.answer_role("wrong_answer", name, cells_by_column)
        if role is None:
            advice = "write it as text and call it wrong_answer"
        elif role == "wrong_answer":
            advice = f"use {_format_option({role: name})}, or call it wrong_answer"
        else:
            advice = f"use {_format_option({role: name})}"
        raise CircuitsError(
            f"the column {quote_names([name])} may hold wrong answers. If so, {advice}. "
            f"If not, use {_format_option({'wrong_answer': None})}"
        )


def _require_answers_are_not_pairs(cells_by_column: CellsByColumn) -> None:
    """Refuse a column `answers` with two in every row: [" Mary", " John"] may be a right and a wrong one, or a set."""
    name = next(name for name in cells_by_column if key(name) == "answers")
    column = [cells.parse_literal(cell) for cell in cells_by_column[name]]
    if column and all(isinstance(answers, list | tuple) and len(answers) == 2 for answers in column):
        as_right_and_wrong = _format_option({"answer": f"{name}.0", "wrong_answer": f"{name}.1"})
        as_set = _format_option({"answer": name})
        raise CircuitsError(
            f"every row has two {name}. If they are the right and the wrong one, use {as_right_and_wrong}. "
            f"If both are right, use {as_set}"
        )


def _format_option(columns: Columns) -> str:
    """Write a choice of columns as the user would pass it, both in Python and on the command line."""
    flags = []
    for role, name in columns.items():
        flags += ["--column", f"{role}={name or ''}"]
    return f"columns={dict(columns)} or {shlex.join(flags)}"


def quote_names(names: Iterable[object]) -> str:
    """List column names for a message, shortened if they are long or many."""
    quoted = [repr(str(name)[:40]) for name in names]
    if not quoted:
        return "none"
    if len(quoted) > _MAX_NAMES_SHOWN:
        return f"{', '.join(quoted[:_MAX_NAMES_SHOWN])} and {len(quoted) - _MAX_NAMES_SHOWN} more"
    return ", ".join(quoted)
