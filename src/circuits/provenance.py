"""What a result was asked for with."""

import hashlib
import inspect
import json
import os
from collections.abc import Callable, Iterator, Mapping, Set
from functools import wraps
from types import CodeType
from typing import Any, ParamSpec, TypeVar

from circuits.results import to_json_value

P = ParamSpec("P")
R = TypeVar("R")
_ONE_OR_SEVERAL = ("heads", "senders", "receivers", "positions", "lengths", "names")
_NO_OPTIONS = ("model", "text", "a", "b", "folder", "executor")  # Described elsewhere, or without effect on a number.


def sha256(*parts: Any) -> str:
    """Of their JSON, so that it is the same on every machine."""
    return hashlib.sha256(json.dumps(_described(parts)).encode()).hexdigest()


def records_options(analysis: Callable[P, R]) -> Callable[P, R]:
    """Its result's provenance gains `options`, defaults included, and what a task says of itself."""
    signature = inspect.signature(analysis)

    @wraps(analysis)
    def recording(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return analysis(*args, **kwargs)  # Python's own message names the function.
        bound.apply_defaults()
        given = {name: value for name, value in bound.arguments.items() if name not in _NO_OPTIONS}
        given = {name: list(value) if isinstance(value, Iterator) else value for name, value in given.items()}
        result: Any = analysis(**bound.arguments | given)  # type: ignore[call-arg]
        about = given.pop("task").provenance if hasattr(given.get("task"), "provenance") else {}
        if code := getattr(given.get("metric"), "__code__", None):
            about["metric_sha256"] = _code_sha256(code)
        given |= {name: [given[name]] for name in _ONE_OR_SEVERAL if isinstance(given.get(name), str | int)}
        result.provenance.update({"options": _described(given), **about} | result.provenance)
        return result

    return recording


def _code_sha256(code: CodeType) -> str:
    """A hash of a function's operations, names and constants, which tells two metrics of one name apart."""
    constants = [_code_sha256(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return sha256(code.co_code.hex(), code.co_names, constants)


def _described(value: Any) -> Any:
    if hasattr(value, "tolist") or hasattr(value, "edges"):  # An array, or a circuit.
        return _described(value.tolist() if hasattr(value, "tolist") else value.edges)
    if isinstance(value, Mapping):
        return {str(key): _described(own) for key, own in value.items()}
    if isinstance(value, list | tuple | range | Set):
        return [_described(own) for own in (sorted(value, key=str) if isinstance(value, Set) else value)]
    if hasattr(value, "itertuples"):
        return _described(value.to_dict("records"))
    if isinstance(value, str | int | float | None):
        return to_json_value(value)
    if isinstance(value, os.PathLike) or type(value).__module__ == "torch":  # A device or a dtype.
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
