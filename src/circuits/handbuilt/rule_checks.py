"""Checks what a user gives to `build`: the blocks of the residual stream, and each layer's heads and MLPs.

A description from which no model can be made is refused, with the head's name and what to write instead. One in which
a head reads a block that is still empty gets a warning only, since a circuit may be broken on purpose.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from circuits.errors import CircuitsError, require, require_count, warn
from circuits.handbuilt.components import POSITION, TOKEN, Blocks, Copy, Head, Layer, Match, Mlp

_MAX_NAMES = 4  # Heads and MLPs that one warning lists.
_MAX_WEIGHT = 1e30  # Larger numbers overflow float32 once they are scaled.


def checked_blocks(blocks: Any) -> dict[str, int]:
    """Return the blocks' widths as Python's own integers, and refuse anything else."""
    require(
        isinstance(blocks, Mapping),
        f'blocks must be a dict of widths, such as {{"token": 32, "position": 32}}, not {_describe(blocks)}',
    )
    require(TOKEN in blocks and POSITION in blocks, f"the blocks must include {TOKEN!r} and {POSITION!r}")
    widths = {}
    for name, width in blocks.items():
        require(isinstance(name, str), f"a block's name must be a string, not {_describe(name)}")
        widths[name] = require_count(f"the width of {name!r}", width, low=1 if name in (TOKEN, POSITION) else 0)
    return widths


def require_valid_layers(blocks: Blocks, layers: Any) -> None:
    """Refuse anything but a list of layers, each of which is a list of `Head`s and `Mlp`s that fit the blocks."""
    form = "layers must be a list that holds a list for each layer, such as [[first_head], [second_head]]"
    require(_is_list(layers), f"{form}, not {_describe(layers)}")
    for index, layer in enumerate(layers):
        require(_is_list(layer), f"{form}, but layer {index} is {_describe(layer)}")
        for component in layer:
            if not isinstance(component, Head | Mlp):
                raise CircuitsError(
                    f"layer {index} must hold only Heads and Mlps, not {_describe(component)}{_advice(component)}"
                )
    require(
        any(isinstance(component, Head) for layer in layers for component in layer),
        "a model needs at least one Head: Head() attends evenly, and writes nothing",
    )
    for step in _steps(layers):
        for name, component in step:
            try:
                _require_valid_component(blocks, component)
            except CircuitsError as error:
                raise CircuitsError(f"{name}: {error}") from None


def _require_valid_component(blocks: Blocks, component: Head | Mlp) -> None:
    if isinstance(component, Head):
        looks: Any = component.looks
        form = "looks must be a list of Match terms"
        require(_is_list(looks), f"{form}, not {_describe(looks)}{_advice(looks)}")
        for match in looks:
            require(isinstance(match, Match), f"{form}, but holds {_describe(match)}{_advice(match)}")
            _require_valid_match(blocks, match)
        if component.copies is None:
            return
    copy = component.copies
    require(isinstance(copy, Copy), f"copies must be one Copy, not {_describe(copy)}")
    assert copy is not None
    _require_valid_copy(blocks, copy)
    if isinstance(component, Mlp):
        require(
            _shape_of_numbers("the threshold", component.threshold) in ((), (blocks[copy.source],)),
            "the threshold must be one number, or one for each dimension of the source",
        )


def _require_valid_match(blocks: Blocks, match: Match) -> None:
    query_width = _width(blocks, match.query)
    key_width = _width(blocks, match.key)
    shape = _shape_of_numbers("a Match's table", match.table)
    require(
        shape == (query_width, key_width) or (shape == () and query_width == key_width),
        f"a match of {match.query!r} with {match.key!r} needs a table of {query_width} by {key_width}",
    )
    require(
        isinstance(match.not_at_start, int | np.bool_),
        f"not_at_start must be True or False, not {_describe(match.not_at_start)}{_advice(match.not_at_start)}",
    )


def _require_valid_copy(blocks: Blocks, copy: Copy) -> None:
    source_width = _width(blocks, copy.source)
    target_width = _width(blocks, copy.target)
    names = f"{copy.source!r} and {copy.target!r}"
    table = f"a table of {source_width} by {target_width}"
    shape = _shape_of_numbers("a Copy's gain", copy.gain)
    if shape == ():
        require(source_width == target_width, f"the blocks {names} differ in width, so the gain must be {table}")
    else:
        require(shape == (source_width, target_width), f"a copy between {names} needs {table}")


def _width(blocks: Blocks, name: Any) -> int:
    require(isinstance(name, str), f"a block is given by its name, not as {_describe(name)}")
    require(name in blocks, f"there is no block {name!r}; the blocks are {', '.join(blocks)}")
    return blocks[name]


def _shape_of_numbers(what: str, value: Any) -> tuple[int, ...]:
    """Return the shape of a number or an array, and refuse any other value."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise CircuitsError(f"the rows of {what} differ in length") from error
    require(array.dtype.kind in "biuf", f"{what} must be a number or an array of real numbers, not {_describe(value)}")
    require(
        float(array.min(initial=0)) > -_MAX_WEIGHT and float(array.max(initial=0)) < _MAX_WEIGHT,
        f"{what} must be finite, and smaller than {_MAX_WEIGHT:g} in size",
    )
    return array.shape


def _is_list(value: Any) -> bool:
    """Say whether a value holds items in a fixed order, and can be read more than once."""
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping | Set)


def _describe(value: Any) -> str:
    """Name a value's kind for a message: "a Match", "an int", "None"."""
    if value is None:
        return "None"
    if isinstance(value, type):
        return f"the class {value.__name__}"
    kind = "array" if isinstance(value, np.ndarray) else type(value).__name__
    return f"an {kind}" if kind == "Mlp" or kind[0] in "aeiou" else f"a {kind}"


def _advice(misplaced: Any) -> str:
    """Return the end of a message, which says where a `Match` or a `Copy` belongs."""
    if isinstance(misplaced, Match):
        return ": write Head([Match(...)])"
    if isinstance(misplaced, Copy):
        return ": write Head([...], copies=Copy(...)) or Mlp(Copy(...))"
    return ""


def warn_of_empty_reads(layers: Sequence[Layer]) -> None:
    """Warn of each block that a head or an MLP reads before anything has written it."""
    first_writers = {TOKEN: "the embedding", POSITION: "the embedding"}
    early_readers: dict[str, dict[str, None]] = defaultdict(dict)  # By block: the names, each once and in order.
    for step in _steps(layers):
        for name, component in step:
            for block in _blocks_read(component):
                if block not in first_writers:
                    early_readers[block][name] = None
        for name, component in step:
            if component.copies is not None and np.any(np.asarray(component.copies.gain)):
                first_writers.setdefault(component.copies.target, name)

    for block, readers in early_readers.items():
        names = ", ".join(list(readers)[:_MAX_NAMES])
        if len(readers) > _MAX_NAMES:
            names += f" and {len(readers) - _MAX_NAMES:,} more"
        reading = f"{names} {'reads' if len(readers) == 1 else 'read'} the block {block!r}"
        if block in first_writers:
            warn(
                f"{reading} while it is all zeros: nothing earlier writes it. {first_writers[block]} does, but heads "
                "read only earlier layers, and an MLP only those and its own layer's heads"
            )
        else:
            warn(f"{reading}, which is all zeros: nothing writes it")


def _steps(layers: Sequence[Layer]) -> Iterator[list[tuple[str, Head | Mlp]]]:
    """Yield the components that run side by side, with their names: a layer's heads, and then its `Mlp`s."""
    for index, layer in enumerate(layers):
        heads = [component for component in layer if isinstance(component, Head)]
        yield [(f"L{index}H{number}", head) for number, head in enumerate(heads)]
        yield [(f"MLP{index}", component) for component in layer if isinstance(component, Mlp)]


def _blocks_read(component: Head | Mlp) -> Iterator[str]:
    if isinstance(component, Head):
        for match in component.looks:
            yield from (match.query, match.key)
    if component.copies is not None:
        yield component.copies.source
