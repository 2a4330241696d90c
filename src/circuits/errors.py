"""The error and the warning that this package raises on purpose, and the checks of arguments."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any


class CircuitsError(ValueError):
    """Input that cannot be analysed. The message is one line that names the cause."""


class UnknownName(CircuitsError, KeyError):
    """Bad input in square brackets."""

    __str__ = ValueError.__str__


class CircuitsWarning(UserWarning):
    """The analysis ran, but its numbers may mislead."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CircuitsError(message)


def require_count(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    """Returns Python's own integer: NumPy's overflow, and neither JSON nor torch's generators take them."""
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    bounds = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    require(not whole or abs(int(value)) < 2**63, f"{name} is too large")
    require(
        whole and int(value) >= low and (high is None or int(value) <= high),
        f"{name} must be a whole number {bounds}, not {value!r}",
    )
    return int(value)


def require_seed(seed: object) -> int:
    return require_count("seed", seed, 0, 2**63 - 1)


def as_list(values: Any) -> list[Any]:
    """Where a list is expected, one bare value stands for a list of itself."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def require_choice(
    name: str, value: object, choices: Iterable[str], error: type[CircuitsError] = CircuitsError
) -> None:
    choices = list(choices)
    if value not in choices:
        raise error(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def one_line(error: BaseException) -> str:
    """The start of a library's message, fit to quote in one of ours."""
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300] or type(error).__name__
