"""Tabulates a model's FLOPs, KV cache and attention scores at several context lengths, from its sizes alone.

Attention's *core* is the part whose FLOPs grow with the square of the length: the scores QKᵀ and the weighted sum of
the values. The rest of a layer is attention's projections and the MLP.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from circuits.cost import formulas
from circuits.cost.architecture import PRESETS, Architecture, attention_only, sum_if_known
from circuits.cost.from_config import from_config
from circuits.errors import CircuitsError, as_list, require, require_choice, require_count
from circuits.results import Result, versions
from circuits.store import disk, hub, manifest

BYTES_PER_VALUE = {"fp32": 4, "float32": 4, "bf16": 2, "bfloat16": 2, "fp16": 2, "float16": 2, "fp8": 1, "int8": 1}
MAX_LENGTH = 2**40  # Tokens: far past any model's context.
_TOKENS_PER_SUFFIX = {"": 1, "k": 2**10, "m": 2**20}
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_DOUBLING_COLUMNS = ("forward_flops", "core_flops", "kv_cache_bytes", "score_bytes_per_layer")


@dataclass(frozen=True, eq=False, repr=False)
class Cost(Result):
    """What one sequence of `context` tokens costs a model. A figure that the config does not tell is None.

    Attributes:
        score_bytes_per_layer: The size of one layer's full matrices of attention scores.
        state_bytes: What the convolutions and linear recurrences keep, however long the context.
        core_share: The share of the forward pass's FLOPs that goes to attention's core.
        crossover_tokens: The first length at which the core costs as much as all the rest. It is also None if
            windows keep the core cheaper at every length.
        doubling: The factor by which the FLOPs, the cache and the scores grow when the context doubles.
        lengths: A dict for each length in the table, with its FLOPs and bytes. `_row` has the keys.
        conventions: Sentences on what was counted, and on what is not known.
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
        return "\n".join([self._sizes_line(), self._crossover_line(), self._doubling_line()])

    def _sizes_line(self) -> str:
        line = f"{self.model} at {self.context:,} tokens: "
        if self.core_share is not None:
            line += f"attention's core is {self.core_share:.1%} of the FLOPs, "
        line += f"the KV cache takes {format_bytes(self.kv_cache_bytes)}, "
        line += f"and one layer's scores {format_bytes(self.score_bytes_per_layer)}."
        if self.state_bytes is None:
            line += " The state of its other layers is not known."
        elif self.state_bytes > 0:
            line += f" The state of its linear layers takes {format_bytes(self.state_bytes)} more."
        return line

    def _crossover_line(self) -> str:
        if self.crossover_tokens is not None:
            return f"The core overtakes the rest of the blocks at {self.crossover_tokens:,} tokens."
        if self.core_share is None:
            return "Its FLOPs are not known."
        return "Windows keep the core cheaper than the rest at every length."

    def _doubling_line(self) -> str:
        factors = self.doubling
        line = "Doubling the context multiplies "
        if self.core_share is not None:
            line += f"the FLOPs by {factors['forward_flops']:.2f} (the core's by {factors['core_flops']:.2f}), "
        line += f"the cache by {factors['kv_cache_bytes']:.2f} "
        line += f"and the scores by {factors['score_bytes_per_layer']:.2f}."
        return line


def format_bytes(count: int) -> str:
    """Format a number of bytes in the largest binary unit that it reaches, such as "1.5 GiB"."""
    power = 0
    while power < len(_BYTE_UNITS) - 1 and count >= 1024 ** (power + 1):
        power += 1
    return f"{count / 1024**power:.4g} {_BYTE_UNITS[power]}"


def parse_length(length: int | str) -> int:
    """Read a number of tokens such as `8192`, `8k` or `1.5m`, where k is 1,024 and m is 1,024k."""
    if isinstance(length, str):
        refusal = f"a length is a whole number of tokens, such as 8192 or 128k, not {length!r}"
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([km]?)", length.strip().lower().replace("_", ""))
        if match is None:
            raise CircuitsError(refusal)
        number, suffix = match.groups()
        if "." in number:
            require(suffix != "", refusal)
        n_tokens = Decimal(number) * _TOKENS_PER_SUFFIX[suffix]
        require(n_tokens % 1 == 0, refusal)
        length = int(n_tokens)
    return require_count("a length", length, low=1, high=MAX_LENGTH)


def estimate(
    model: disk.PathLike | Mapping[str, Any] | Architecture,
    context: int | str | None = None,
    *,
    lengths: int | str | Iterable[int | str] | None = None,
    causal: bool = True,
    dtype: str = "bf16",
    revision: str | None = None,
) -> Cost:
    """Count the FLOPs and the attention memory that one sequence costs a model, without loading its weights.

    Args:
        model: A preset ("toy", "gpt3" or "llama3-8b"), a hub name (only its config is fetched), a folder, a
            config.json, a config as a dict, or what `from_sizes` returns.
        context: The number of tokens, such as 8192 or "128k". By default it is the model's own context length.
        lengths: The other lengths in the table. By default they double from an eighth of `context` to 16 times it.
        causal: Whether only the query-key pairs under the causal mask are counted. A model with windows needs True.
        dtype: The type of the cache and the scores: "fp32", "bf16", "fp16", "fp8" or "int8".
        revision: The revision on the hub, or a checkpoint of a trained model. It is refused for any other `model`.

    Returns:
        A `Cost` with `kv_cache_bytes`, `score_bytes_per_layer`, `core_share` (the share of the FLOPs in the scores
        and their weighted sum), `crossover_tokens`, `doubling`, and a row for each of the `lengths`.

    Caveats:
        These are counts, and not timings. They leave out the embedding, the logits, the softmax and the norms. A
        figure that the config does not tell is None, and `conventions` says which. Of a hand-built model, only the
        attention is counted. A model from `circuits.train` has no MLPs.

    Example:
        >>> import circuits
        >>> cost = circuits.cost.estimate("llama3-8b", "128k")
        >>> cost.kv_cache_bytes / 2**30, round(cost.core_share, 2)
        (16.0, 0.71)
    """
    dtype = dtype.lower()
    require_choice("dtype", dtype, BYTES_PER_VALUE)
    bytes_per_value = BYTES_PER_VALUE[dtype]
    architecture = _read_architecture(model, revision)
    if context is None:
        context = architecture.context
    if context is None:
        raise CircuitsError(f"no context length is known for {architecture.name}: give one")
    context = parse_length(context)
    require(
        causal or not _window_sizes(architecture),
        f"{architecture.name} has sliding windows, which are only counted causally",
    )

    rows = {
        length: _row(architecture, length, causal=causal, bytes_per_value=bytes_per_value)
        for length in _table_lengths(context, lengths)
    }
    context_row = rows[context]
    doubled_row = _row(architecture, 2 * context, causal=causal, bytes_per_value=bytes_per_value)
    return Cost(
        model=architecture.name,
        context=context,
        kv_cache_bytes=context_row["kv_cache_bytes"],
        score_bytes_per_layer=context_row["score_bytes_per_layer"],
        state_bytes=sum_if_known((layer.state_size for layer in architecture.layers), times=bytes_per_value),
        core_share=context_row["core_share"],
        crossover_tokens=architecture.crossover(causal),
        doubling={column: _growth(context_row[column], doubled_row[column]) for column in _DOUBLING_COLUMNS},
        lengths=tuple(rows.values()),
        conventions=_conventions(architecture, context_row, causal=causal, dtype=dtype),
        provenance={"revision": revision, "causal": causal, "dtype": dtype, "versions": versions(packages=())},
    )


def _read_architecture(model: disk.PathLike | Mapping[str, Any] | Architecture, revision: str | None) -> Architecture:
    """Return the layers' sizes for any of the ways in which `estimate` takes a model."""
    if isinstance(model, Architecture):
        require(revision is None, f"sizes are no hub name, so they have no revision {revision!r}")
        return model
    if isinstance(model, Mapping):
        require(revision is None, f"a config is no hub name, so it has no revision {revision!r}")
        return from_config(model, "the config")
    name = os.path.expanduser(model)
    is_preset = name.lower() in PRESETS
    if is_preset or Path(name).is_file() or name.lower().endswith(".json"):
        require(revision is None, f"{name} is no hub name, so it has no revision {revision!r}")
        return PRESETS[name.lower()] if is_preset else from_config(disk.read_json(name), name)
    if manifest.holds_saved_model(name):  # A folder with a model that this package built or trained.
        return attention_only(manifest.read(manifest.locate(name, revision)), name)
    # A transformers model, in a folder or on the hub. A peft adapter, such as a LoRA, is counted as its base model.
    base_model, _ = hub.locate(name, revision).base_and_adapters()
    return from_config(disk.read_json(base_model.folder / hub.CONFIG), name)


def _table_lengths(context: int, lengths: int | str | Iterable[int | str] | None) -> list[int]:
    """Return the context and the given lengths in order, by default the doublings from 1/8 of it to 16 times it."""
    if lengths is None:
        other_lengths = {context * 2**step // 8 for step in range(8)} - {0}
    else:
        other_lengths = {parse_length(length) for length in as_list(lengths)}
    return sorted({context} | other_lengths)


def _row(architecture: Architecture, length: int, *, causal: bool, bytes_per_value: int) -> dict[str, Any]:
    """Return the table's row for one sequence of `length` tokens."""
    projection_flops = architecture.projection_flops(length)
    core_flops = architecture.core_flops(length, causal)
    mlp_flops = architecture.mlp_flops(length)
    forward_flops = sum_if_known([projection_flops, core_flops, mlp_flops])
    # What a layer stores for the backward pass, by Korthikanti et al. 2022. Their formula holds only in 16 bits, and
    # for "classic" layers: plain multi-head attention without a window, and an MLP of 4 times the width.
    activation_bytes = None
    if architecture.is_classic and bytes_per_value == 2:
        activation_bytes = formulas.activation_bytes(length, architecture.width, architecture.heads)
    return {
        "length": length,
        "projection_flops": projection_flops,
        "core_flops": core_flops,
        "mlp_flops": mlp_flops,
        "forward_flops": forward_flops,
        "training_flops": None if forward_flops is None else 3 * forward_flops,
        "core_share": core_flops / forward_flops if core_flops and forward_flops else None,
        "pairs_per_head": formulas.attention_pair_count(length, causal=causal),
        "kv_cache_bytes": architecture.cache_size(length) * bytes_per_value,
        "score_bytes_per_layer": formulas.score_bytes(length, architecture.heads, bytes_per_value),
        # What FlashAttention keeps in place of the scores: one float32 log-sum-exp per head and query.
        "tiled_bytes_per_layer": formulas.tiled_bytes(length, architecture.heads),
        "activation_bytes_per_layer": activation_bytes,
    }


def _growth(before: int | None, after: int | None) -> float | None:
    """Return the factor by which a count grows: None if it is not known, and 0 if it starts at 0."""
    if before is None or after is None:
        return None
    return after / before if before > 0 else 0


def _window_sizes(architecture: Architecture) -> list[int]:
    """Return the window of each layer that has one."""
    return [layer.window_size for layer in architecture.layers if layer.window_size is not None]


def _conventions(
    architecture: Architecture, context_row: dict[str, Any], *, causal: bool, dtype: str
) -> tuple[str, ...]:
    """Return the sentences that tell the user what was counted, and what is not known."""
    n_layers = len(architecture.layers)
    sentences = [
        f"{'Causal' if causal else 'Dense'} attention, {dtype}, one sequence, blocks only (no embedding or logits).",
        "A product of m × k by k × n counts 2mkn FLOPs; softmax and norms count none. Training is 3 forward passes.",
        *architecture.notes,
    ]
    window_sizes = _window_sizes(architecture)
    if window_sizes:
        sentences.append(
            f"In {len(window_sizes)} of {n_layers} layers the core and the cache are capped at a window of "
            f"{max(window_sizes):,} tokens. Scores are the full matrices that a naive kernel makes."
        )
    # A `state_size` of None is a state of unknown size.
    layers_with_state = [layer for layer in architecture.layers if layer.state_size != 0]
    if layers_with_state:
        sentences.append(
            f"{len(layers_with_state)} of {n_layers} layers have a convolution or a linear recurrence. Their state "
            "does not grow with the context, and is not part of the KV cache. Their matrices count as projections, "
            "and the recurrence itself is not counted."
        )
    if context_row["forward_flops"] is None:
        phrases = {"projection_flops": "the projections", "core_flops": "the core", "mlp_flops": "the MLPs"}
        unknown = " and ".join(phrase for column, phrase in phrases.items() if context_row[column] is None)
        sentences.append(f"The KV cache and the scores are known. The FLOPs of {unknown} are not, and so no total is.")
    if architecture.context and context_row["length"] > architecture.context:
        sentences.append(f"This is past the model's own context of {architecture.context:,} tokens.")
    return tuple(sentences)
