"""The manifest of a hand-built or trained model: `circuits.json`, the file in its folder that gives its sizes.

It also names the blocks of a hand-built model's residual stream.

This module also finds such a model's checkpoints. It does not import torch, so `circuits cost` can use it.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from circuits.errors import CircuitsError, one_line, require, require_count
from circuits.store import disk, folder_swap, formats
from circuits.store.upgrades import upgrade

MANIFEST = "circuits.json"
CHECKPOINTS = "checkpoints"  # A subfolder. Each checkpoint is a whole saved model in it: checkpoints/step80/.
MAX_NUMBERS = 500_000_000  # 2 GB in float32. Larger sizes are refused before anything is allocated.
MAX_LAYERS = 10_000  # Each layer takes time to build, however small it is.


@dataclass(frozen=True)
class Sizes:
    """The sizes of a hand-built or trained model, under TransformerLens's names. A `d_mlp` of 0 means no MLPs."""

    n_layers: int
    n_heads: int
    d_model: int
    d_head: int
    d_vocab: int
    n_ctx: int
    d_mlp: int = 0

    def __post_init__(self) -> None:
        for name, size in asdict(self).items():
            minimum = 0 if name == "d_mlp" else 1
            # This stores Python's own integer in place of a NumPy one, though the dataclass is frozen.
            object.__setattr__(self, name, require_count(name, size, low=minimum))
        require(
            self.n_layers <= MAX_LAYERS, f"this model would have {self.n_layers:,} layers; the limit is {MAX_LAYERS:,}"
        )
        require(
            self.numbers <= MAX_NUMBERS, f"this model would hold {self.numbers:,} numbers; the limit is {MAX_NUMBERS:,}"
        )

    @property
    def numbers(self) -> int:
        """The number of elements in the model's weight matrices and causal masks. Biases are not counted."""
        attention = 4 * self.n_heads * self.d_model * self.d_head
        causal_mask = self.n_ctx**2
        mlp = 2 * self.d_mlp * self.d_model
        embeddings = (2 * self.d_vocab + self.n_ctx) * self.d_model  # W_E, W_U and W_pos.
        return self.n_layers * (attention + causal_mask + mlp) + embeddings


def holds_saved_model(folder: disk.PathLike) -> bool:
    """Return whether the folder holds a hand-built or trained model. A save that was cut short is finished first."""
    folder_swap.finish(Path(folder))
    return os.path.isfile(Path(folder) / MANIFEST)


def split_revision(name: str) -> tuple[str, str | None]:
    """Split "MODEL@REVISION" in two. The revision is None without an "@", or if the whole name is a folder."""
    model, separator, revision = name.rpartition("@")
    malformed = f"{name!r} is not of the form MODEL or MODEL@REVISION"
    if not separator or Path(name).is_dir():
        require(name, malformed)
        return name, None
    require(model and revision, malformed)
    return model, revision


def checkpoint_folders(folder: disk.PathLike) -> dict[str, Path]:
    """Return the folder of each of a saved model's checkpoints, by the checkpoint's name."""
    return {path.parent.name: path.parent for path in Path(folder).glob(f"{CHECKPOINTS}/*/{MANIFEST}")}


def locate(folder: disk.PathLike, revision: str | None) -> Path:
    """Return the folder of the checkpoint named `revision`, or the model's own folder if that is None."""
    if revision is None:
        return Path(folder)
    checkpoints = checkpoint_folders(folder)
    names = sorted(checkpoints, key=lambda name: (len(name), name))  # So "step80" comes before "step160".
    listed = ", ".join(names) if names else "none"
    require(revision in checkpoints, f"{folder} has no checkpoint {revision!r}; it has {listed}")
    return checkpoints[revision]


def read(folder: Path) -> Sizes:
    """Read the sizes from the manifest in a model's folder."""
    with _reading(folder) as document:
        return Sizes(**document["sizes"])


def read_residual_blocks(folder: Path, sizes: Sizes) -> dict[str, int]:
    """Read each block's width by its name, in the order of the residual stream. A trained model has no blocks."""
    with _reading(folder) as document:
        blocks = {block["name"]: block["width"] for block in document["residual_blocks"]}
    is_well_formed = all(isinstance(name, str) and type(width) is int and width >= 0 for name, width in blocks.items())
    require(
        not blocks or (is_well_formed and sum(blocks.values()) == sizes.d_model),
        f"the model in {folder} is damaged: its residual_blocks are not names with widths that add up to d_model",
    )
    return blocks


@contextmanager
def _reading(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the manifest in its current version. Inside the block, a missing or malformed key counts as damage."""
    document = disk.read_json(folder / MANIFEST)
    formats.MODEL.require_readable(document, folder / MANIFEST)
    try:
        yield upgrade(document)
    except (KeyError, TypeError) as error:
        raise CircuitsError(f"the model in {folder} is damaged: {one_line(error)}") from error


def write(folder: Path, sizes: Sizes, residual_blocks: Mapping[str, int]) -> None:
    """Write the manifest into a model's folder."""
    listed = [{"name": name, "width": width} for name, width in residual_blocks.items()]
    disk.write_json(folder / MANIFEST, formats.MODEL.header() | {"sizes": asdict(sizes), "residual_blocks": listed})
