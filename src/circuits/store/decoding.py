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


def decoded(kind: Any, value: Any) -> Any:
    """A value that does not fit raises a LookupError, a TypeError, a ValueError or an AttributeError."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, UnionType):
        return None if value is None and NoneType in parts else decoded(parts[0], value)
    if origin is dict:
        return {decoded(parts[0], key): decoded(parts[1], own) for key, own in value.items()}
    if origin in (tuple, list, Sequence):
        if not isinstance(value, list | tuple):
            raise TypeError(f"expected a list, not {type(value).__name__}")
        each = parts if origin is tuple and parts[-1] is not ... else parts[:1] * len(value)
        return (list if origin is list else tuple)(decoded(*pair) for pair in zip(each, value, strict=True))
    if hasattr(kind, "array_type"):
        return np.array(value, _DTYPES[kind.dtype.__name__])
    if isinstance(kind, type) and is_dataclass(kind):
        value = value | getattr(kind, "_restored", lambda _: {})(value)
        return kind(
            **{one.name: decoded(_hints(kind)[one.name], value[one.name]) for one in fields(kind) if one.name in value}
        )
    if hasattr(kind, "_fields"):
        return kind(*value)
    if kind is float and isinstance(value, int | None):
        return math.nan if value is None else value
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value
