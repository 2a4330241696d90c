"""The one error and the one warning that this package raises on purpose."""

from collections.abc import Iterable
from numbers import Integral


class CircuitsError(ValueError):
    """Input that cannot be analysed. The message is one line that names the cause."""


class CircuitsWarning(UserWarning):
    """The analysis ran, but its numbers may mislead."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CircuitsError(message)


def require_count(name: str, value: object, low: int = 1, high: int | None = None) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    bounds = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
    require(
        whole and int(value) >= low and (high is None or int(value) <= high),  # type: ignore[call-overload]
        f"{name} must be a whole number {bounds}, not {value!r}",
    )


def require_seed(seed: object) -> None:
    require_count("seed", seed, 0, 2**63 - 1)


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")


def one_line(error: BaseException) -> str:
    """The start of a library's message, fit to quote in one of ours."""
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300] or type(error).__name__
