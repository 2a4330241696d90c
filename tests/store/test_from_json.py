import math
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pytest
from jaxtyping import Float32

from circuits.store.from_json import load_dataclass


@dataclass
class Inner:
    value: float
    unit: str = "share"


@dataclass
class Outer:
    name: str
    inners: tuple[Inner, ...]
    shape: tuple[int, int]
    flags: Sequence[bool]
    share: float | None
    arrays: dict[str, Float32[np.ndarray, "n"]]  # noqa: F821
    _private: int = 7


CONTENT = {
    "name": "caf\udce9",
    "inners": [{"value": None, "unit": "nats"}, {"value": 3, "unit": "edges"}],
    "shape": [2, 3],
    "flags": [True],
    "share": None,
    "arrays": {"loss": [1, None]},
    "no field": 0,
}


def test_values_come_back_as_they_were():
    loaded = load_dataclass(Outer, CONTENT)
    assert (loaded.name, loaded.shape, loaded.flags, loaded.share) == ("caf\udce9", (2, 3), (True,), None)
    assert math.isnan(loaded.inners[0].value) and type(loaded.inners[1].value) is int and loaded._private == 7
    np.testing.assert_array_equal(loaded.arrays["loss"], np.array([1, np.nan], np.float32), strict=True)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"name": 3}, "expected str in name"),
        ({"inners": "ab"}, "expected a list in inners"),
        ({"inners": [3]}, "expected an object in inners.0"),
        ({"inners": [{"value": 1.0}]}, "it lacks 'unit' in inners.0"),
        ({"inners": [{"value": "1", "unit": ""}]}, "expected a number in inners.0.value"),
        ({"shape": [2]}, "a list is too short in shape"),
        ({"shape": [2, "3"]}, "expected int in shape.1"),
        ({"arrays": {"loss": ["x"]}}, "could not convert string to float: 'x' in arrays.loss"),
    ],
)
def test_the_error_names_the_problem_and_its_place(change, message):
    with pytest.raises(ValueError) as caught:
        load_dataclass(Outer, CONTENT | change)
    assert str(caught.value) == message


def test_the_command_line_shows_its_help_without_pydantic():
    command = [sys.executable, "-X", "importtime", "-m", "circuits", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "circuits.store.disk" in imports and "pydantic" not in imports
