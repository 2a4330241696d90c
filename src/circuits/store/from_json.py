"""JSON back into the value that a type annotation describes."""

import math
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

_DTYPES = {"Float": np.float64, "Float32": np.float32, "Int": np.int64, "Int32": np.int32, "Bool": np.bool_}
_hints = cache(get_type_hints)


def decoded(kind: Any, value: Any, complete: bool) -> Any:
    """The value as the type `kind`. A misfit raises a LookupError, TypeError, ValueError or AttributeError.

    If `complete`, a dataclass's public fields must all be there: a default would be a number that nobody measured.
    """
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, UnionType):
        return None if value is None and NoneType in parts else decoded(parts[0], value, complete)
    if origin is dict:
        return {decoded(parts[0], key, complete): decoded(parts[1], item, complete) for key, item in value.items()}
    if origin in (tuple, list, Sequence):
        if not isinstance(value, list | tuple):
            raise TypeError(f"expected a list, not {type(value).__name__}")
        kinds = parts if origin is tuple and parts[-1] is not ... else parts[:1] * len(value)
        items = [decoded(part, item, complete) for part, item in zip(kinds, value, strict=True)]
        return items if origin is list else tuple(items)
    if hasattr(kind, "array_type"):
        return np.array(value, _DTYPES[kind.dtype.__name__])
    if isinstance(kind, type) and is_dataclass(kind):
        value = value | getattr(kind, "_restored", lambda _: {})(value)
        names = [field.name for field in fields(kind)]
        wanted = [name for name in names if name in value or (complete and not name.startswith("_"))]
        return kind(**{name: decoded(_hints(kind)[name], value[name], complete) for name in wanted})
    if hasattr(kind, "_fields"):
        return kind(*value)
    if kind is float and isinstance(value, int | None):
        return math.nan if value is None else value
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value
