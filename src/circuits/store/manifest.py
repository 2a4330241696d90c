"""The sizes of a model made here, and the file that holds them in its folder. No torch is needed to read it."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

from circuits.errors import CircuitsError, one_line, require, require_count
from circuits.store import disk, folder_swap

FORMAT, VERSION, MANIFEST = "induction-circuits/model", 2, "circuits.json"
CHECKPOINTS = "checkpoints"
MAX_NUMBERS, MAX_LAYERS = 500_000_000, 10_000


@dataclass(frozen=True)
class Sizes:
    n_layers: int
    n_heads: int
    d_model: int
    d_head: int
    d_vocab: int
    n_ctx: int
    d_mlp: int = 0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            object.__setattr__(self, name, require_count(name, value, int(name != "d_mlp")))
        require(
            self.n_layers <= MAX_LAYERS, f"this model would have {self.n_layers:,} layers; the limit is {MAX_LAYERS:,}"
        )
        require(
            self.numbers <= MAX_NUMBERS, f"this model would hold {self.numbers:,} numbers; the limit is {MAX_NUMBERS:,}"
        )

    @property
    def numbers(self) -> int:
        layer = 4 * self.n_heads * self.d_model * self.d_head + self.n_ctx**2  # weights, and the causal mask
        return self.n_layers * (layer + 2 * self.d_mlp * self.d_model) + (2 * self.d_vocab + self.n_ctx) * self.d_model


def is_saved(folder: disk.PathLike) -> bool:
    folder_swap.finish(Path(folder))
    return os.path.isfile(Path(folder) / MANIFEST)


def split_revision(name: str) -> tuple[str, str | None]:
    model, at, revision = name.rpartition("@")
    if not at or Path(name).is_dir():
        model, revision = name, ""
    require(model and (revision or model == name), f"{name!r} is not of the form MODEL or MODEL@REVISION")
    return model, revision or None


def locate(folder: disk.PathLike, revision: str | None) -> Path:
    """The folder itself, or that of its checkpoint `revision`."""
    if revision is None:
        return Path(folder)
    found = {path.parent.name: path.parent for path in Path(folder).glob(f"{CHECKPOINTS}/*/{MANIFEST}")}
    names = ", ".join(sorted(found, key=lambda name: (len(name), name))) or "none"
    require(revision in found, f"{folder} has no checkpoint {revision!r}; it has {names}")
    return found[revision]


def read(folder: Path) -> Sizes:
    content = disk.read_stored(folder / MANIFEST, FORMAT, VERSION)
    try:
        return Sizes(**content["sizes"])
    except (KeyError, TypeError) as error:
        raise CircuitsError(f"the model in {folder} is damaged: {one_line(error)}") from error


def write(folder: Path, sizes: Sizes) -> None:
    """Version 2 adds MLPs. A model without them is written as version 1, which older releases open too."""
    listed = {name: size for name, size in asdict(sizes).items() if size}
    disk.write_json(folder / MANIFEST, {"format": FORMAT, "version": VERSION if sizes.d_mlp else 1, "sizes": listed})
