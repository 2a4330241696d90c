"""Loading a dataclass, such as a result, from parsed JSON.

pydantic checks and converts the values. The dataclasses themselves know nothing of it, so this module adds to their
type annotations how each type is stored: NaN as null, an array as nested lists, a dataclass as an object.
"""

import math
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Annotated, Any, NotRequired, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import AfterValidator, BeforeValidator, InstanceOf, PlainValidator, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic refuses the standard library's before Python 3.12.

from circuits.results import Result

T = TypeVar("T")

# NumPy's dtype for each of jaxtyping's names.
_DTYPES = {"Float": np.float64, "Float32": np.float32, "Int": np.int64, "Int32": np.int32, "Bool": np.bool_}
# pydantic's errors that speak of Python's containers, in the words of JSON.
_JSON_PROBLEMS = {"tuple_type": "expected a list", "list_type": "expected a list", "dict_type": "expected an object"}


def load_dataclass(dataclass_type: type[T], content: dict[str, Any]) -> T:
    """Return the dataclass that a JSON object describes. Keys that are not its fields are ignored.

    Every public field must be there, even one with a default, which would pass for a number that was measured.
    Content that does not fit raises a ValueError that names the first problem, or whatever error a result's
    `_fields_from_json` meets in it.
    """
    try:
        return _type_adapter(dataclass_type).validate_python(content)  # type: ignore[arg-type]
    except ValidationError as error:
        raise ValueError(_first_problem(error)) from error


@cache
def _type_adapter(dataclass_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(_as_stored(dataclass_type))


def _as_stored(annotation: Any) -> Any:
    """Return the annotation with which pydantic reads a value of this type from its stored form."""
    if annotation is float:
        return Annotated[Any, PlainValidator(_read_float)]
    if annotation in (str, int, bool):
        # These are checked, never converted. pydantic's own `str` would refuse a file name that is not UTF-8.
        return InstanceOf[annotation]  # type: ignore[misc]
    if hasattr(annotation, "array_type"):  # A jaxtyping array.
        dtype = _DTYPES[annotation.dtype.__name__]
        return Annotated[Any, PlainValidator(lambda nested_lists: np.array(nested_lists, dtype))]
    if is_dataclass(annotation):
        return _dataclass_as_stored(annotation)

    arguments = tuple(_as_stored(argument) for argument in get_args(annotation))
    if not arguments:
        return annotation
    if type(None) in arguments:  # `X | None`, the only union in stored dataclasses.
        return arguments[0] | None
    if get_origin(annotation) is Sequence:
        return tuple[arguments[0], ...]  # type: ignore[valid-type]
    return get_origin(annotation)[arguments]


def _dataclass_as_stored(dataclass_type: Any) -> Any:
    """Return the annotation that reads a JSON object key by key, and then builds the dataclass from it."""
    annotations = get_type_hints(dataclass_type)
    keys = {}
    for field in fields(dataclass_type):
        annotation = _as_stored(annotations[field.name])
        keys[field.name] = NotRequired[annotation] if field.name.startswith("_") else annotation
    return Annotated[
        TypedDict(dataclass_type.__name__, keys),  # type: ignore[operator]
        BeforeValidator(partial(_with_restored_fields, dataclass_type)),
        AfterValidator(lambda values: dataclass_type(**values)),
    ]


def _with_restored_fields(dataclass_type: type, content: Any) -> Any:
    """Add the fields that a result's JSON has under another key or shape, such as `_log_x` under "log_x"."""
    if issubclass(dataclass_type, Result) and isinstance(content, dict):
        return content | dataclass_type._fields_from_json(content)
    return content


def _read_float(value: Any) -> float:
    """Read null as NaN. An integer stays one, so that it is written again as it was."""
    if value is None:
        return math.nan
    if not isinstance(value, int | float):
        raise ValueError("expected a number")
    return value


def _first_problem(error: ValidationError) -> str:
    """Describe the first of pydantic's errors in a few words, such as "it lacks 'status' in checks.0"."""
    problem = error.errors()[0]
    keys = problem["loc"]
    if problem["type"] == "missing" and isinstance(keys[-1], str):
        description = f"it lacks {keys[-1]!r}"
        keys = keys[:-1]
    elif problem["type"] == "missing":
        description = "a list is too short"
        keys = keys[:-1]
    elif problem["type"] == "is_instance_of":
        description = f"expected {problem['ctx']['class']}"
    else:
        description = _JSON_PROBLEMS.get(problem["type"], problem["msg"].removeprefix("Value error, "))
    if not keys:
        return description
    return f"{description} in {'.'.join(map(str, keys))}"
