"""Refuse a folder that holds two saves of a model, of which transformers might read the older.

Saving into a used folder can leave the earlier weights there with the new ones, in another format or another number of
shards. transformers reads whichever comes first in its own order of file names, without a warning.
"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from circuits.errors import CircuitsError
from circuits.store import disk, hub

_RELATIVE_TOLERANCE = 2**-7  # The epsilon of bfloat16: one of two saves of the same weights may be in 16 bits.
_ABSOLUTE_TOLERANCE = 1e-6  # For weights near zero.


def require_one_set_of_weights(source: hub.Source, file_names: Sequence[str]) -> None:
    """Raise if a folder has several of these weight files, unless the one that will be read is known to be current.

    `file_names` is in the order in which the files are looked for. A repository on the hub is not checked.
    """
    is_on_hub = source.commit is not None
    if is_on_hub:
        return
    saves = [source.folder / name for name in file_names if _is_complete(source.folder / name)]
    if not saves:
        return
    preferred, *ignored_saves = saves
    for ignored in ignored_saves:
        if not _supersedes(preferred, ignored):
            raise CircuitsError(
                f"{source.name} holds two sets of weights, {preferred.name} and {ignored.name}, and one may be stale: "
                "remove the one that is not wanted"
            )


def _supersedes(preferred: Path, ignored: Path) -> bool:
    """Return whether `preferred` is a safetensors save that is no older than the .bin save `ignored`, or equals it.

    Repositories often hold the same weights in both formats, and a later save is usually the safetensors. Two saves in
    one format, such as a single file and a set of shards, always give False.
    """
    if "safetensors" not in preferred.name or "safetensors" in ignored.name:
        return False
    return ignored.stat().st_mtime <= preferred.stat().st_mtime or _have_same_weights(preferred, ignored)


def _shards(path: Path) -> list[Path]:
    """Return the weight files that a JSON index lists. Any other weight file is its own only shard."""
    if path.suffix != ".json":
        return [path]
    return sorted({path.parent / name for name in disk.read_json(path)["weight_map"].values()})


def _is_complete(path: Path) -> bool:
    return path.is_file() and all(shard.is_file() for shard in _shards(path))


def _read_weights(path: Path) -> Mapping[str, Tensor]:
    return ChainMap(*(load_state_dict(str(shard)) for shard in _shards(path)))


def _have_same_weights(first_path: Path, second_path: Path) -> bool:
    """Return whether the tensors that both saves hold under one name are equal, up to the rounding of 16 bits."""
    first = _read_weights(first_path)
    second = _read_weights(second_path)
    for key in first.keys() & second.keys():
        if first[key].shape != second[key].shape:
            return False
        if not torch.allclose(
            first[key].float(), second[key].float(), rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE
        ):
            return False
    return True
