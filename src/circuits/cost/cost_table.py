"""What a model's attention costs at each context length."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from circuits.cost import formulas
from circuits.cost.architecture import PRESETS, Architecture, attention_only, total
from circuits.cost.from_config import from_config
from circuits.errors import CircuitsError, as_list, require, require_choice, require_count
from circuits.results import Result, versions
from circuits.store import disk, hub, manifest

BYTES = {"fp32": 4, "float32": 4, "bf16": 2, "bfloat16": 2, "fp16": 2, "float16": 2, "fp8": 1, "int8": 1}
MAX_LENGTH = 2**40


@dataclass(frozen=True, eq=False, repr=False)
class Cost(Result):
    """For one sequence. The fields are at `context`; `lengths` has the same and more at every length.

    `state_bytes` is what the layers without attention keep. What the config does not tell is None.
    """

    model: str
    context: int
    kv_cache_bytes: int
    score_bytes_per_layer: int
    state_bytes: int | None
    core_share: float | None
    crossover_tokens: int | None
    doubling: dict[str, float | None]
    lengths: tuple[dict[str, Any], ...]
    conventions: tuple[str, ...]
    provenance: dict[str, Any]

    def _rows(self) -> list[dict[str, Any]]:
        return list(self.lengths)

    def _summary(self) -> str:
        times, flops = self.doubling, self.core_share is not None
        state = {0: "", None: " The state of its other layers is not known."}.get(self.state_bytes)
        crossover = (
            "Windows keep the core cheaper than the rest at every length." if flops else "Its FLOPs are not known."
        )
        if self.crossover_tokens:
            crossover = f"The core overtakes the rest of the blocks at {self.crossover_tokens:,} tokens."
        return (
            f"{self.model} at {self.context:,} tokens: "
            + (f"attention's core is {self.core_share:.1%} of the FLOPs, " if flops else "")
            + f"the KV cache takes {show_bytes(self.kv_cache_bytes)}, and one layer's scores "
            f"{show_bytes(self.score_bytes_per_layer)}."
            + (
                f" The state of its linear layers takes {show_bytes(self.state_bytes or 0)} more."
                if state is None
                else state
            )
            + f"\n{crossover}\nDoubling the context multiplies "
            + (
                f"the FLOPs by {times['forward_flops']:.2f} (the core's by {times['core_flops']:.2f}), "
                if flops
                else ""
            )
            + f"the cache by {times['kv_cache_bytes']:.2f} and the scores by {times['score_bytes_per_layer']:.2f}."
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
    model: disk.PathLike | Mapping[str, Any] | Architecture,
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
    windows = [layer.sight.window for layer in model.layers if layer.sight.window]
    require(causal or not windows, f"{model.name} has sliding windows, which are only counted causally")

    around = [here * 2**step // 8 for step in range(8)] if lengths is None else map(parse_length, as_list(lengths))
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
    if others := sum(layer.state != 0 for layer in model.layers):
        conventions.append(
            f"{others} of {len(model.layers)} layers have a convolution or a linear recurrence. Their state does "
            "not grow "
            "with the context, and is not part of the KV cache. Their matrices count as projections, and the "
            "recurrence "
            "itself is not counted."
        )
    if now["forward_flops"] is None:
        parts = {"projection_flops": "the projections", "core_flops": "the core", "mlp_flops": "the MLPs"}
        unknown = " and ".join(part for key, part in parts.items() if now[key] is None)
        conventions.append(
            f"The KV cache and the scores are known. The FLOPs of {unknown} are not, and so no total is."
        )
    if model.context and here > model.context:
        conventions.append(f"This is past the model's own context of {model.context:,} tokens.")
    growing = ("forward_flops", "core_flops", "kv_cache_bytes", "score_bytes_per_layer")
    return Cost(
        model.name,
        here,
        now["kv_cache_bytes"],
        now["score_bytes_per_layer"],
        total((layer.state for layer in model.layers), times=BYTES[dtype]),
        now["core_share"],
        model.crossover(causal),
        {key: now[key] and doubled[key] / now[key] for key in growing},
        tuple(rows.values()),
        tuple(conventions),
        {"revision": revision, "causal": causal, "dtype": dtype, "versions": versions(())},
    )


def _architecture(model: disk.PathLike | Mapping[str, Any] | Architecture, revision: str | None) -> Architecture:
    if isinstance(model, Architecture):
        return model
    if isinstance(model, Mapping):
        return from_config(model, "the config")
    name = os.path.expanduser(model)
    if name.lower() in PRESETS or Path(name).is_file() or name.lower().endswith(".json"):
        require(revision is None, f"{name} is no hub name, so it has no revision {revision!r}")
        return PRESETS.get(name.lower()) or from_config(disk.read_json(name), name)
    if manifest.is_saved(name):
        return attention_only(manifest.read(manifest.locate(name, revision)), name)
    base, _ = hub.locate(name, revision).base_and_adapters()
    return from_config(disk.read_json(base.folder / hub.CONFIG), name)


def _row(model: Architecture, T: int, causal: bool, size: int) -> dict[str, Any]:
    projections, core, mlp = model.projection_flops(T), model.core_flops(T, causal), model.mlp_flops(T)
    forward = total([projections, core, mlp])
    return {
        "length": T,
        "projection_flops": projections,
        "core_flops": core,
        "mlp_flops": mlp,
        "forward_flops": forward,
        "training_flops": total([forward], times=3),
        "core_share": core / forward if core and forward else None,
        "pairs_per_head": formulas.attention_pair_count(T, causal=causal),
        "kv_cache_bytes": model.cache_numbers(T) * size,
        "score_bytes_per_layer": formulas.score_bytes(T, model.heads, size),
        "tiled_bytes_per_layer": formulas.tiled_bytes(T, model.heads),
        # The formula is for the classic block in 16 bits, and would be a wrong number for any other.
        "activation_bytes_per_layer": (
            formulas.activation_bytes(T, model.width, model.heads) if model.classic and size == 2 else None
        ),
    }
