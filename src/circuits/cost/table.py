"""What a model's attention costs at each context length."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from circuits.cost import formulas
from circuits.cost.architecture import PRESETS, Architecture, attention_only
from circuits.cost.configs import from_config
from circuits.errors import CircuitsError, require, require_choice, require_count, several
from circuits.results import Result, versions
from circuits.store import files, hub, manifest

BYTES = {"fp32": 4, "float32": 4, "bf16": 2, "bfloat16": 2, "fp16": 2, "float16": 2, "fp8": 1, "int8": 1}
MAX_LENGTH = 2**40


@dataclass(frozen=True, eq=False, repr=False)
class Cost(Result):
    """For one sequence. The fields are at `context`; `lengths` has the same and more at every length."""

    model: str
    context: int
    kv_cache_bytes: int
    score_bytes_per_layer: int
    core_share: float
    crossover_tokens: int | None
    doubling: dict[str, float]
    lengths: tuple[dict[str, Any], ...]
    conventions: tuple[str, ...]
    provenance: dict[str, Any]

    def _rows(self) -> list[dict[str, Any]]:
        return list(self.lengths)

    def _summary(self) -> str:
        crossover = "Windows keep the core cheaper than the rest at every length."
        if self.crossover_tokens:
            crossover = f"The core overtakes the rest of the blocks at {self.crossover_tokens:,} tokens."
        times = self.doubling
        return (
            f"{self.model} at {self.context:,} tokens: attention's core is {self.core_share:.1%} of the FLOPs, the KV "
            f"cache takes {show_bytes(self.kv_cache_bytes)}, and one layer's scores "
            f"{show_bytes(self.score_bytes_per_layer)}.\n"
            f"{crossover}\nDoubling the context multiplies the FLOPs by {times['forward_flops']:.2f} (the core's by "
            f"{times['core_flops']:.2f}), the cache by {times['kv_cache_bytes']:.2f} and the scores by "
            f"{times['score_bytes_per_layer']:.2f}."
        )


def show_bytes(count: int) -> str:
    power = min(6, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB')[power]}"


def parse_length(length: int | str) -> int:
    """`8192`, `8k` or `1m`, where k is 1,024 and m is 1,024k."""
    if isinstance(length, str):
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([km]?)", length.strip().lower().replace("_", ""))
        count = Decimal(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]] if match else None
        if match is None or count is None or count % 1 or ("." in match[1] and not match[2]):
            raise CircuitsError(f"a length is a whole number of tokens, such as 8192 or 128k, not {length!r}")
        length = int(count)
    return require_count("a length", length, 1, MAX_LENGTH)


def estimate(
    model: files.PathLike | Mapping[str, Any] | Architecture,
    context: int | str | None = None,
    *,
    lengths: int | str | Iterable[int | str] | None = None,
    causal: bool = True,
    dtype: str = "bf16",
    revision: str | None = None,
) -> Cost:
    """For a preset, a hub name (its config only), a folder, a config.json, a config as a dict, or `from_sizes`.

    `context` defaults to the model's own, and `lengths` to doublings around it.
    """
    require_choice("dtype", dtype := dtype.lower(), BYTES)
    model = _architecture(model, revision)
    context = model.context if context is None else context
    require(context is not None, f"no context length is known for {model.name}: give one")
    here = parse_length(context)  # type: ignore[arg-type]
    windows = [layer.window for layer in model.layers if layer.window]
    require(causal or not windows, f"{model.name} has sliding windows, which are only counted causally")

    around = [here * 2**step // 8 for step in range(8)] if lengths is None else map(parse_length, several(lengths))
    rows = {T: _row(model, T, causal, BYTES[dtype]) for T in sorted({here, *around} - {0})}
    now, doubled = rows[here], _row(model, 2 * here, causal, BYTES[dtype])
    conventions = [
        f"{'Causal' if causal else 'Dense'} attention, {dtype}, one sequence, blocks only (no embedding or logits).",
        "A product of m × k by k × n counts 2mkn FLOPs; softmax and norms count none. Training is 3 forward passes.",
        *model.notes,
    ]
    if windows:
        conventions.append(
            f"In {len(windows)} of {len(model.layers)} layers the core and the cache are capped at a window of "
            f"{max(windows):,} tokens. Scores are the full matrices that a naive kernel makes."
        )
    if model.context and here > model.context:
        conventions.append(f"This is past the model's own context of {model.context:,} tokens.")
    growing = ("forward_flops", "core_flops", "kv_cache_bytes", "score_bytes_per_layer")
    return Cost(
        model.name,
        here,
        now["kv_cache_bytes"],
        now["score_bytes_per_layer"],
        now["core_share"],
        model.crossover(causal),
        {key: doubled[key] / now[key] for key in growing},
        tuple(rows.values()),
        tuple(conventions),
        {"revision": revision, "causal": causal, "dtype": dtype, "versions": versions(())},
    )


def _architecture(model: files.PathLike | Mapping[str, Any] | Architecture, revision: str | None) -> Architecture:
    if isinstance(model, Architecture):
        return model
    if isinstance(model, Mapping):
        return from_config(model, "the config")
    name = os.path.expanduser(model)
    if name.lower() in PRESETS or Path(name).is_file() or name.lower().endswith(".json"):
        require(revision is None, f"{name} is no hub name, so it has no revision {revision!r}")
        return PRESETS.get(name.lower()) or from_config(files.read_json(name), name)
    if manifest.is_saved(name):
        return attention_only(manifest.read(manifest.locate(name, revision)), name)
    return from_config(files.read_json(hub.config_file(name, revision)), name)


def _row(model: Architecture, T: int, causal: bool, size: int) -> dict[str, Any]:
    projections, core, mlp = model.projection_flops(T), model.core_flops(T, causal), model.mlp_flops(T)
    forward = projections + core + mlp
    return {
        "length": T,
        "projection_flops": projections,
        "core_flops": core,
        "mlp_flops": mlp,
        "forward_flops": forward,
        "training_flops": 3 * forward,
        "core_share": core / forward,
        "pairs_per_head": formulas.attention_pair_count(T, causal=causal),
        "kv_cache_bytes": model.cache_numbers(T) * size,
        "score_bytes_per_layer": formulas.score_bytes(T, model.heads, size),
        "tiled_bytes_per_layer": formulas.tiled_bytes(T, model.heads),
        # The formula is for the classic block in 16 bits, and would be a wrong number for any other.
        "activation_bytes_per_layer": (
            formulas.activation_bytes(T, model.width, model.heads) if model.classic and size == 2 else None
        ),
    }
