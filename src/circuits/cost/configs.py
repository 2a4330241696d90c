"""From a transformers config.json to an `Architecture`. A size that is missing is an error, never a default."""

from collections.abc import Mapping
from typing import Any

from circuits.cost.architecture import MAX_LAYERS, Architecture, Layer, default_head_dim, grouped_attention_weights
from circuits.cost.windows import layer_windows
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
_WINDOWED = {"gemma2", "gemma3_text", "gpt_oss"}

_KEYS = {
    "layer count": ("num_hidden_layers", "n_layer", "num_layers"),
    "width": ("hidden_size", "n_embd", "n_embed"),
    "head count": ("num_attention_heads", "n_head", "num_heads"),
    "MLP width": ("intermediate_size", "n_inner", "ffn_dim"),
    "expert count": ("n_routed_experts", "num_local_experts", "num_experts"),
    "experts per token": ("num_experts_per_tok", "experts_per_token"),
    "expert width": ("moe_intermediate_size", "intermediate_size"),
    "context": ("max_position_embeddings", "n_positions"),
}
_NOT_UNDERSTOOD = (
    "add_cross_attention",
    "is_encoder_decoder",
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
        keys = f" ({' or '.join(_KEYS[size])})" if size in _KEYS else ""
        require(value := self.get(size, low=1), f"{self.name} gives no {size}{keys}")
        return value


def from_config(values: Mapping[str, Any], name: str) -> Architecture:
    notes = []
    if isinstance(values.get("text_config"), Mapping):
        values = values["text_config"]
        notes.append("Only the text model is counted.")
    config, family = _Config(values, name), values.get("model_type")
    require(
        family is None or (isinstance(family, str) and family in PLAIN | GATED),
        f"the blocks of {name} ({family}) are not understood: give its sizes explicitly",
    )
    for key in _NOT_UNDERSTOOD:
        require(not values.get(key), f"{name} sets {key}, whose cost is not understood")
    count, width, heads = config.need("layer count"), config.need("width"), config.need("head count")
    require_count(f"the layer count of {name}", count, 1, MAX_LAYERS)

    if config.get("kv_lora_rank"):
        weights, key_width, value_width, cached = _latent(config, width, heads)
        notes.append(
            "Latent attention: the cache is counted in its compressed layout (the latent and the rotary key), "
            "and the FLOPs with keys and values expanded."
        )
    else:
        own = config.need("head_dim") if family in _OWN_HEAD_DIM else config.get("head_dim", low=1)
        key_width = value_width = own or default_head_dim(width, heads)
        kv_heads = (config.need if family in _GROUPED else config.get)("num_key_value_heads") or heads
        weights, cached = grouped_attention_weights(width, heads, kv_heads, key_width), 2 * kv_heads * key_width

    if family in _WINDOWED:
        config.need("sliding_window")
    gated = family in GATED
    if family is None:
        gated = values.get("hidden_act") in ("silu", "swish")
        notes.append(
            f"The config has no model_type, so by its hidden_act the MLP is taken as {'' if gated else 'un'}gated."
        )
    if config.get("expert count"):
        notes.append("Mixture of experts: the router and the experts that a token is sent to are counted.")
    try:
        windows = layer_windows(values, count)
        layers = tuple(Layer(weights, _mlp(config, width, 2 + gated, i), window) for i, window in enumerate(windows))
    except TypeError as error:
        raise CircuitsError(f"{name} has a setting of the wrong type: {error}") from error
    context = config.get("context") or None
    return Architecture(name, width, heads, key_width, value_width, cached, layers, context, tuple(notes))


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
