"""The error and the warning that this package raises on purpose, and helpers that check arguments."""

import inspect
import traceback
import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import Any

_MAX_INT64 = 2**63 - 1  # The largest integer that NumPy and torch take.
_MAX_QUOTED_CHARACTERS = 300  # `one_line` cuts a longer message off here, so that an error stays readable.


class CircuitsError(ValueError):
    """The input cannot be analysed. The message is one line that names the cause."""


class UnknownName(CircuitsError, KeyError):
    """A lookup such as `result["L9H9"]` named something that is not there. It can also be caught as a `KeyError`."""

    __str__ = ValueError.__str__  # KeyError would put the message in quotes.


class CircuitsWarning(UserWarning):
    """The analysis ran, but its numbers may mislead."""


def warn(message: str) -> None:
    """Issue a `CircuitsWarning` that points at the user's own line: the nearest caller outside this package."""
    level = 1
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("circuits", "contextlib"):  # The frames of contextlib's decorators lie between ours.
            break
        level += 1
    warnings.warn(message, CircuitsWarning, stacklevel=level)


def require(condition: object, message: str) -> None:
    """Raise a `CircuitsError` with this message unless the condition holds."""
    if not condition:
        raise CircuitsError(message)


def require_count(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    """Check that the argument `name` is an integer from `low` to `high` inclusive, and return it as a Python int.

    Callers should go on with the returned value: NumPy's integers overflow, and neither JSON nor torch's random
    generators take them.
    """
    if isinstance(value, Integral) and not isinstance(value, bool):
        count = int(value)
        require(abs(count) <= _MAX_INT64, f"{name} is too large")
        if count >= low and (high is None or count <= high):
            return count
    bounds = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    raise CircuitsError(f"{name} must be a whole number {bounds}, not {value!r}")


def require_seed(seed: object) -> int:
    """Check that a seed is one that both NumPy and torch take, and return it as a Python int."""
    return require_count("seed", seed, low=0, high=_MAX_INT64)


def require_choice(
    name: str, value: object, choices: Iterable[str], error: type[CircuitsError] = CircuitsError
) -> None:
    """Raise `error`, listing the choices, unless the argument `name` is one of them."""
    choices = list(choices)
    if value not in choices:
        raise error(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def as_list(values: Any) -> list[Any]:
    """Return an argument that takes one value or several as a list: "L1H0" gives ["L1H0"], and (1, 2) gives [1, 2].

    The numbers of an array or a tensor become Python's own.
    """
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, Iterable) and not isinstance(values, str):
        return list(values)
    return [values]


def one_line(error: BaseException) -> str:
    """Return the first paragraph of an exception's message on one line, for quoting in a `CircuitsError`.

    It is cut off after 300 characters, with no mark. An exception without a message gives the name of its class.
    """
    first_paragraph = str(error).strip().split("\n\n")[0]
    line = " ".join(first_paragraph.split())
    if not line:
        return type(error).__name__
    return line[:_MAX_QUOTED_CHARACTERS]
