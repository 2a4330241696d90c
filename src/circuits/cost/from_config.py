"""From a transformers config.json to an `Architecture`.

A complete config of a familiar family is read here, at once and without torch. For any other, `measured` asks
transformers itself. One that transformers does not know either gives what its keys alone can tell.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from circuits.cost.architecture import (
    EXPERTS,
    LATENT,
    MAX_LAYERS,
    Architecture,
    Layer,
    default_head_dim,
    grouped_attention_weights,
)
from circuits.cost.attention_windows import layer_kinds, layer_windows
from circuits.errors import CircuitsError, require, require_count

# Whether an MLP has a gate is in no config: it is part of the family's code.
PLAIN = {"gpt2", "gpt_neo", "gpt_neox", "gptj", "opt", "bloom", "phi", "starcoder2"}
GATED = {
    *("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "phi3", "smollm3"),
    *("gemma", "gemma2", "gemma3_text", "olmo", "olmo2", "olmo3", "olmoe", "granite", "stablelm", "cohere"),
    *("gpt_oss", "deepseek_v2", "deepseek_v3", "kimi_k2"),
}
_FOUR_TIMES = {"gpt2", "gpt_neo", "gptj", "bloom"}  # Their code defines the MLP's width so, where the config has none.
_OWN_HEAD_DIM = {"qwen3", "gemma", "gemma2", "gemma3_text", "gpt_oss"}  # Not the width over the heads.
# Where their configs are silent, these families' code falls back on grouped keys, or on a window.
_GROUPED = _OWN_HEAD_DIM | {
    "mistral",
    "ministral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3_moe",
    "starcoder2",
    "smollm3",
}
_WINDOWED = {"mistral", "ministral", "gemma2", "gemma3_text", "gpt_oss", "olmo3"}
_ONE_WINDOW = {"mistral", "mixtral", "phi3", "starcoder2"}  # It holds in every layer.
_TEXT_PARTS = ("text_config", "llm_config", "language_config")
_NOT_DENSE = re.compile(
    "mamba|ssm|linear_|conv_|hybrid|recurren|rwkv|lightning|attn_type|attention_interval|block_configs"
)

_KEYS = {
    "layer count": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "width": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "head count": ("num_attention_heads", "n_head", "num_heads", "n_heads"),
    "num_key_value_heads": ("num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", "multi_query_group_num"),
    "head_dim": ("head_dim", "kv_channels"),
    "MLP width": ("intermediate_size", "n_inner", "ffn_dim"),
    "expert count": ("n_routed_experts", "num_local_experts", "num_experts"),
    "experts per token": ("num_experts_per_tok", "experts_per_token"),
    "expert width": ("moe_intermediate_size", "intermediate_size"),
    "context": ("max_position_embeddings", "n_positions"),
}
_NOT_UNDERSTOOD = (
    "attention_chunk_size",
    "num_kv_shared_layers",
    "index_topk",
)


class _Config:
    def __init__(self, values: Mapping[str, Any], name: str) -> None:
        self.values, self.name = values, name

    def get(self, size: str, low: int = 0) -> int:
        """0 where the config does not have it."""
        for key in _KEYS.get(size, (size,)):
            if (value := self.values.get(key)) is not None:
                return require_count(f"{key} in {self.name}", value, low)
        return 0

    def need(self, size: str) -> int:
        keys = f" ({' or '.join(_KEYS[size])})" if size in _KEYS and " " in size else ""
        require(value := self.get(size, low=1), f"{self.name} gives no {size}{keys}")
        return value


def from_config(values: Mapping[str, Any], name: str) -> Architecture:
    text = next((values[key] for key in _TEXT_PARTS if isinstance(values.get(key), Mapping)), values)
    family, config = text.get("model_type"), _Config(text, name)
    require(
        all(isinstance(part.get("model_type"), str | None) for part in (values, text)),
        f"the model_type of {name} is no name",
    )
    for key in ("add_cross_attention", "is_encoder_decoder"):
        require(not (values.get(key) or text.get(key)), f"{name} sets {key}, whose cost is not understood")
    for size in ("layer count", "width", "head count"):
        if any(key in text for key in _KEYS[size]):
            config.need(size)
    require_count(f"the layer count of {name}", config.get("layer count") or 1, 1, MAX_LAYERS)
    if (
        (heads := config.get("head count"))
        and isinstance(groups := text.get("num_key_value_heads"), int)
        and groups > 0
    ):
        grouped_attention_weights(1, heads, groups, 1)

    failure, found = None, None
    if _is_familiar(text, inside=text is not values) or not (family or values.get("model_type")):
        try:
            found = _from_keys(text, name)
        except CircuitsError as error:
            failure = error
    if found is None and (family or values.get("model_type")):
        from circuits.cost import from_meta_model

        try:
            found = from_meta_model.architecture(values, text, name)
        except CircuitsError as error:
            raise failure or error from None
    found = found or _from_keys(text, name)
    return replace(found, notes=("Only the text model is counted.",) * (text is not values) + found.notes)


def _is_familiar(values: Mapping[str, Any], inside: bool) -> bool:
    """Whether the keys say all, or the family's config class may fill in or override something."""
    family = values.get("model_type")
    window = values.get("sliding_window", family in _WINDOWED) and values.get("use_sliding_window") is not False
    listed = layer_kinds(values) or (family in _ONE_WINDOW and "sliding_window" in values)
    plain = set(layer_kinds(values) or ()) <= {"full_attention", "sliding_attention", "global", "local"}
    complete = not inside or any(key in values for key in _KEYS["context"])
    return (
        family in PLAIN | GATED
        and bool(listed or not window)
        and plain
        and complete
        and not values.get("per_layer_config")
    )


def _from_keys(values: Mapping[str, Any], name: str) -> Architecture:
    config, family, notes = _Config(values, name), values.get("model_type"), []
    known = family is None or family in PLAIN | GATED
    strange = [key for key in values if _NOT_DENSE.search(key) and values[key]]
    if values.get("sliding_window") and values.get("use_sliding_window") is not False:
        strange += [key for key in values if re.search("global_|local_|every|swa|full_att", key) and values[key]]
    require(
        known or layer_kinds(values) or not strange,
        f"transformers does not know {family}, and {name} does not list its layer types, though it sets "
        f"{''.join(strange[:1])}: give its sizes explicitly",
    )
    for key in _NOT_UNDERSTOOD:
        require(not values.get(key), f"{name} sets {key}, whose cost is not understood")
    count, width, heads = config.need("layer count"), config.need("width"), config.need("head count")
    require_count(f"the layer count of {name}", count, 1, MAX_LAYERS)

    if config.get("kv_lora_rank"):
        weights, key_width, value_width, cached = _latent(config, width, heads)
        notes.append(LATENT)
    else:
        own = config.need("head_dim") if family in _OWN_HEAD_DIM else config.get("head_dim", low=1)
        key_width = value_width = own or default_head_dim(width, heads)
        kv_heads = (config.need if family in _GROUPED else config.get)("num_key_value_heads") or heads
        if not known and values.get("multi_query") and not values.get("new_decoder_architecture"):
            kv_heads = 1
        if not known:
            kv_heads = heads if values.get("multi_query_attention") is False else kv_heads
            value_width = config.get("v_head_dim") or key_width
        weights = grouped_attention_weights(width, heads, kv_heads, key_width + value_width) // 2
        cached = kv_heads * (key_width + value_width)

    gated = family in GATED
    if family is None:
        gated = values.get("hidden_act") in ("silu", "swish")
        notes.append(
            f"The config has no model_type, so by its hidden_act the MLP is taken as {'' if gated else 'un'}gated."
        )
    if not known:
        notes.append(f"transformers does not know {family}: its attention is taken to be what these keys usually mean.")
    elif config.get("expert count"):
        notes.append(EXPERTS)
    try:
        layers = tuple(
            Layer(
                weights,
                _mlp(config, width, 2 + gated, at) if known else None,
                heads,
                key_width + value_width,
                cached,
                sight,
            )
            if sight
            else Layer(None, None, 0, 0, 0, state=None)
            for at, sight in enumerate(layer_windows(values, count))
        )
    except TypeError as error:
        raise CircuitsError(f"{name} has a setting of the wrong type: {error}") from error
    context = config.get("context") or None
    require(any(layer.heads for layer in layers), f"{name} has no layer with attention")
    return Architecture(name, width, layers, context, tuple(notes))


def _latent(config: _Config, width: int, heads: int) -> tuple[int, int, int, int]:
    """DeepSeek's multi-head latent attention: weights, key width, value width, and numbers cached."""
    latent, rotary = config.need("kv_lora_rank"), config.need("qk_rope_head_dim")
    plain, value = config.need("qk_nope_head_dim"), config.need("v_head_dim")
    query, rank = heads * (plain + rotary), config.get("q_lora_rank")
    queries = rank * (width + query) if rank else width * query
    keys_and_values = width * (latent + rotary) + latent * heads * (plain + value)
    return queries + keys_and_values + heads * value * width, plain + rotary, value, latent + rotary


def _mlp(config: _Config, width: int, matrices: int, layer: int) -> int:
    experts = config.get("expert count")
    require(config.get("moe_layer_freq") <= 1, f"{config.name} sets moe_layer_freq, whose cost is not understood")
    dense = (
        not experts
        or layer < config.get("first_k_dense_replace")
        or layer in (config.values.get("mlp_only_layers") or ())
        or (layer + 1) % (config.get("decoder_sparse_step") or 1) != 0
    )
    if dense:
        usual = config.values.get("model_type") in _FOUR_TIMES and not config.get("MLP width")
        return matrices * width * (4 * width if usual else config.need("MLP width"))
    shared = config.get("shared_expert_intermediate_size")  # Qwen's, which has a gate of one unit.
    active = (config.need("experts per token") + config.get("n_shared_experts")) * config.need("expert width") + shared
    return matrices * width * active + width * (experts + bool(shared))
