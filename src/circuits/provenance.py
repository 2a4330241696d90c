"""Records in a result how it was made: the arguments of the analysis, and hashes of its inputs.

Every result has a dict `provenance` for this. It lets a run be repeated, and shows whether two results are comparable.
"""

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
# These take one value or a list. They are always recorded as a list, so that "L1H0" and ["L1H0"] compare equal.
_LIST_ARGUMENTS = ("heads", "senders", "receivers", "positions", "lengths", "names")
# These have entries of their own in the provenance, or have no effect on any number. "a" and "b" are the two models
# or results that `compare` takes.
_UNRECORDED_ARGUMENTS = ("model", "text", "a", "b", "folder", "executor")


def sha256(*values: Any) -> str:
    """Return a hash of the values. It is taken of their JSON, so it is the same on every machine."""
    return hashlib.sha256(json.dumps(_as_json(values)).encode()).hexdigest()


def records_options(analysis: Callable[P, R]) -> Callable[P, R]:
    """Decorate an analysis so that its result's `provenance["options"]` holds its arguments, defaults included.

    The argument `task` is recorded by copying in the entries of its own provenance. A `metric` that is a function also
    gets a hash of its code, as "metric_sha256". Entries that the analysis itself wrote are never overwritten.
    """
    signature = inspect.signature(analysis)

    @wraps(analysis)
    def recording(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return analysis(*args, **kwargs)  # This fails too, with Python's message, which names the function.
        bound.apply_defaults()
        options = {}
        for name, value in bound.arguments.items():
            if name not in _UNRECORDED_ARGUMENTS:
                # The analysis would use an iterator up, and leave nothing to record.
                options[name] = list(value) if isinstance(value, Iterator) else value
        result: Any = analysis(**(bound.arguments | options))  # type: ignore[call-arg, arg-type]
        for name, entry in _provenance_entries(options).items():
            result.provenance.setdefault(name, entry)
        return result

    return recording


def _provenance_entries(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that describe these arguments: `options`, and those of a task and of a metric function."""
    options = dict(arguments)
    entries: dict[str, Any] = {}
    if hasattr(options.get("task"), "provenance"):
        entries.update(options.pop("task").provenance)
    metric_code = getattr(options.get("metric"), "__code__", None)
    if metric_code is not None:
        entries["metric_sha256"] = _code_sha256(metric_code)
    for name in _LIST_ARGUMENTS:
        if isinstance(options.get(name), str | int):
            options[name] = [options[name]]
    return {"options": _as_json(options), **entries}


def _code_sha256(code: CodeType) -> str:
    """Return a hash of a function's bytecode, names and constants, which tells two metrics of one name apart."""
    constants = [_code_sha256(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return sha256(code.co_code.hex(), code.co_names, constants)


def _as_json(value: Any) -> Any:
    """Convert a value to JSON's types. One that has no such form, such as a function, is given by its name."""
    if hasattr(value, "tolist"):  # An array or a tensor.
        return _as_json(value.tolist())
    if hasattr(value, "edges"):  # A circuit.
        return _as_json(value.edges)
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, Set):
        return [_as_json(item) for item in sorted(value, key=str)]
    if isinstance(value, list | tuple | range):
        return [_as_json(item) for item in value]
    if hasattr(value, "itertuples"):  # A DataFrame.
        return _as_json(value.to_dict("records"))
    if isinstance(value, str | int | float | None):
        return to_json_value(value)
    if isinstance(value, os.PathLike) or type(value).__module__ == "torch":  # A path, a device or a dtype.
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
