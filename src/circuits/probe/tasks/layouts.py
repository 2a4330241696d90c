"""Which of a file's columns hold the prompts and the answers."""

import re
import shlex
import warnings
from collections.abc import Iterable, Mapping

from circuits.errors import CircuitsError, CircuitsWarning, require

Columns = Mapping[str, str | None]
OURS = ("clean", "corrupt", "answer", "wrong_answer", "answer_id", "wrong_answer_id")
# Ours first, then those of EAP-IG, auto-circuit and feature-circuits. For each role, the first one present is taken.
_KNOWN = {
    "clean": ("clean", "clean_prefix"),
    "corrupt": ("corrupt", "corrupted", "patch_prefix"),
    "answer": ("answer", "answers", "clean_answer"),
    "answer_id": ("answer_id", "clean_answer_idx", "correct_idx"),
    "wrong_answer": ("wrong_answer", "wrong_answers", "patch_answer"),
    "wrong_answer_id": ("wrong_answer_id", "corrupted_answer_idx", "incorrect_idx"),
}
_WRONG = re.compile("wrong|incorrect|distractor|(corrupt|patch).{0,9}answer")
_ANSWER = re.compile("answer|correct|target|label|gold|completion|idx$|tokenid")
_GUESSES = {
    "corrupt": "corrupt|counterfactual|patch|bad|source",
    "answer": "answer|target|label|correct|completion|word|idx",
    "clean": "prompt|prefix|good|sentence|text|input|base",
}


def key(name: object) -> str:
    """Letter case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_-]+", "", str(name)).lower()


def count_known(names: Iterable[str]) -> int:
    known = {key(usual) for own in _KNOWN.values() for usual in own}
    return sum(key(name) in known for name in names)


def checked(columns: object) -> dict[str, str | None]:
    require(isinstance(columns, Mapping | None), 'columns maps our names to the file\'s, as in {"answer": "capital"}')
    mapping, names = {}, {key(name): name for name in OURS}
    for ours, theirs in dict(columns or {}).items():  # type: ignore[call-overload]
        require(
            key(ours) in names,
            f"columns maps our names ({', '.join(OURS)}) to the file's, and {ours!r} is none of ours",
        )
        mapping[names[key(ours)]] = theirs and str(theirs)
    for text in ("answer", "wrong_answer"):
        require(not (mapping.get(text) and mapping.get(f"{text}_id")), f"give {text} or {text}_id, not both")
    return mapping


def resolve(found: Iterable[str], columns: Columns, source: str) -> dict[str, str]:
    """For each of our names that the file has, the `key` of its column."""
    names = {key(name): name for name in found if key(name)}
    chosen = {ours: key(theirs) for ours, theirs in columns.items() if theirs}
    for ours, theirs in chosen.items():
        require(theirs in names, f"{source} has no column {_shown([columns[ours]])}; it has {_shown(names.values())}")
    for ours, usual in _KNOWN.items():
        free = [key(name) for name in usual if key(name) in names and key(name) not in chosen.values()]
        if free and not {ours.removesuffix("_id"), f"{ours.removesuffix('_id')}_id"} & {*chosen, *columns}:
            chosen[ours] = free[0]
    require(
        chosen.get("answer_id") != "correctidx" or "answer_id" in columns or "incorrectidx" in names,
        f"correct_idx in {source} may be a token id or a value such as a year. If it is the answer's id, say so "
        'with columns={"answer_id": "correct_idx"} or --column answer_id=correct_idx',
    )
    if missing := [role for role in OURS[:3] if not {role, f"{role}_id"} & set(chosen)]:
        left = [name for own, name in names.items() if own not in chosen.values()]
        raise CircuitsError(
            f"{source} has no header row with {' and '.join(missing)}. Its columns are {_shown(names.values())}. "
            f"Name the ones to use, as in {_advice(missing, left)}"
        )
    return chosen


def mention_unused(found: Iterable[str], chosen: Mapping[str, str], columns: Columns) -> list[str]:
    """A column that looks like an answer is never ignored without a word."""
    unused = [name for name in found if key(name) not in chosen.values() and "." not in name]
    if not {"wrong_answer", "wrong_answer_id"} & set(chosen) and not columns:
        for name in unused:  # It would change the metric.
            require(
                not _WRONG.search(key(name)),
                f"the column {_shown([name])} would be ignored: call it wrong_answer, or use columns or --column",
            )
    if suspects := [name for name in unused if _WRONG.search(key(name)) or _ANSWER.search(key(name))]:
        note = f"not used, though the name suggests an answer: {_shown(suspects)}"
        warnings.warn(note, CircuitsWarning, stacklevel=4)
        return [note]
    return []


def _advice(missing: list[str], left: list[str]) -> str:
    guessed, left = {}, [name for name in left if name.isprintable() and len(name) < 60]
    for role in (role for role in _GUESSES if role in missing):
        name = next((name for name in left if re.search(_GUESSES[role], name.lower())), "NAME")
        left = [other for other in left if other != name]
        guessed[role + "_id" * (role == "answer" and name.lower().endswith(("idx", "_id", "ids")))] = name
    ordered = {ours: guessed[ours] for ours in OURS if ours in guessed}
    flags = shlex.join(word for ours, theirs in ordered.items() for word in ("--column", f"{ours}={theirs}"))
    return f"columns={ordered} or {flags}"


def _shown(names: Iterable[object]) -> str:
    names = [repr(str(name)[:40]) for name in names]
    return ", ".join(names[:24]) + f" and {len(names) - 24} more" * (len(names) > 24) or "none"
