"""Reads the sizes that decide a model's cost (an `Architecture`) from its transformers config.json.

A config's *family* is its `model_type`. The *familiar* families are those that `family_defaults` has tables for.

1. A complete config of a familiar family, or one that names no family, is read from its keys, without torch.
2. For any other config, `from_meta_model` has transformers build the model without weights, and measures that.
3. If transformers does not know the family either, the keys are taken to mean what they usually do. That gives the
   cost of the attention, and not that of the MLPs.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from circuits.cost import family_defaults
from circuits.cost.architecture import (
    EXPERTS_NOTE,
    LATENT_ATTENTION_NOTE,
    Architecture,
    Layer,
    default_head_dim,
    grouped_attention_weights,
    mlp_weight_count,
    require_equal_groups,
)
from circuits.cost.attention_windows import layer_windows, listed_layer_types
from circuits.errors import CircuitsError, require, require_count
from circuits.store.manifest import MAX_LAYERS

# The keys under which different families give each size. The first that is set counts.
_KEYS_OF_SIZE = {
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
# The keys under which a multimodal model's config holds that of its text model.
_TEXT_CONFIG_KEYS = ("text_config", "llm_config", "language_config")
# Settings whose cost does not follow from the keys: chunked attention, shared caches and sparse attention.
_UNSUPPORTED_KEYS = ("attention_chunk_size", "num_kv_shared_layers", "index_topk")
_PLAIN_LAYER_TYPES = {"full_attention", "sliding_attention", "global", "local"}
# Names of keys which suggest that only some layers have attention, or that only some have the sliding window.
_HYBRID_HINT = re.compile(
    "mamba|ssm|linear_|conv_|hybrid|recurren|rwkv|lightning|attn_type|attention_interval|block_configs"
)
_MIXED_WINDOWS_HINT = re.compile("global_|local_|every|swa|full_att")

# Without attention, the keys tell nothing of what a layer computes or keeps.
_LAYER_WITHOUT_ATTENTION = Layer(
    attention_weights=None, mlp_weights=None, n_heads=0, key_value_width=0, cached_per_token=0, state_size=None
)


@dataclass(frozen=True)
class _Config:
    """A text model's config. A `size` is a name in `_KEYS_OF_SIZE`, such as "width", or a config key itself."""

    values: Mapping[str, Any]
    name: str  # What messages call the model.

    @property
    def family(self) -> str | None:
        return self.values.get("model_type")

    @property
    def has_unfamiliar_family(self) -> bool:
        return self.family is not None and self.family not in family_defaults.FAMILIAR

    def has(self, size: str) -> bool:
        """Return whether the config has a key for this size, even one whose value is null."""
        return any(key in self.values for key in _KEYS_OF_SIZE[size])

    def optional(self, size: str, minimum: int = 0) -> int:
        """Return the size, or 0 if the config does not give it."""
        for key in _KEYS_OF_SIZE.get(size, (size,)):
            value = self.values.get(key)
            if value is not None:
                return require_count(f"{key} in {self.name}", value, minimum)
        return 0

    def required(self, size: str) -> int:
        """Return the size, and refuse a config that does not give it."""
        value = self.optional(size, minimum=1)
        message = f"{self.name} gives no {size}"
        if " " in size:  # It is a phrase, so the keys for it are named too.
            message += f" ({' or '.join(_KEYS_OF_SIZE[size])})"
        require(value > 0, message)
        return value


def from_config(values: Mapping[str, Any], name: str) -> Architecture:
    """Read a config.json's content, which messages call `name`. Of a multimodal model, only the text model is read."""
    text_values = next((values[key] for key in _TEXT_CONFIG_KEYS if isinstance(values.get(key), Mapping)), values)
    config = _Config(text_values, name)
    _require_valid_decoder(values, config)
    architecture = _from_keys_or_meta_model(values, config)
    if text_values is values:
        return architecture
    return replace(architecture, notes=("Only the text model is counted.", *architecture.notes))


def _require_valid_decoder(outer_values: Mapping[str, Any], config: _Config) -> None:
    """Refuse cross-attention and impossible sizes, whichever way the config is read afterwards.

    `outer_values` is the whole config.json. It differs from `config.values` only for a multimodal model.
    """
    for family in (outer_values.get("model_type"), config.family):
        require(isinstance(family, str | None), f"the model_type of {config.name} is no name")
    for key in ("add_cross_attention", "is_encoder_decoder"):
        if outer_values.get(key) or config.values.get(key):
            raise CircuitsError(f"{config.name} sets {key}, whose cost is not understood")
    for size in ("layer count", "width", "head count"):
        if config.has(size):
            config.required(size)
    if config.has("layer count"):
        require_count(f"the layer count of {config.name}", config.required("layer count"), low=1, high=MAX_LAYERS)
    n_kv_heads = config.values.get("num_key_value_heads")
    if config.has("head count") and isinstance(n_kv_heads, int) and n_kv_heads > 0:
        require_equal_groups(config.required("head count"), n_kv_heads)


def _from_keys_or_meta_model(outer_values: Mapping[str, Any], config: _Config) -> Architecture:
    """Try the three ways of the module's docstring in turn. If two fail, the first one's error is raised."""
    if not config.family and not outer_values.get("model_type"):
        return _from_keys(config)
    first_error = None
    if _keys_are_enough(config, is_nested=config.values is not outer_values):
        try:
            return _from_keys(config)
        except CircuitsError as error:
            first_error = error  # The family's config class may have a default for what is missing.

    from circuits.cost import from_meta_model  # Imported late, since it loads torch.

    try:
        measured = from_meta_model.measure_architecture(outer_values, config.values, config.name)
    except CircuitsError as error:
        raise (error if first_error is None else first_error) from None
    return _from_keys(config) if measured is None else measured


def _keys_are_enough(config: _Config, *, is_nested: bool) -> bool:
    """Return whether the keys say everything, so that the family's config class would fill in or override nothing."""
    values = config.values
    if config.family not in family_defaults.FAMILIAR or values.get("per_layer_config"):
        return False
    if is_nested and not config.has("context"):
        return False  # A multimodal model's text config then tends to hold only what differs from the defaults.
    layer_types = listed_layer_types(values)
    if layer_types is not None:
        return set(layer_types) <= _PLAIN_LAYER_TYPES

    # Without layer types, it must be clear which layers have a window.
    if values.get("use_sliding_window") is False:
        return True
    if "sliding_window" not in values:
        return config.family not in family_defaults.WINDOWED_BY_DEFAULT
    return not values["sliding_window"] or config.family in family_defaults.WINDOW_IN_EVERY_LAYER


def _from_keys(config: _Config) -> Architecture:
    """Work out the architecture from the config's keys and the tables of `family_defaults`."""
    _require_readable_keys(config)
    n_layers = config.required("layer count")
    width = config.required("width")
    n_heads = config.required("head count")

    notes = []
    if config.optional("kv_lora_rank"):
        attention_layer = _latent_attention(config, width, n_heads)
        notes.append(LATENT_ATTENTION_NOTE)
    else:
        attention_layer = _grouped_attention(config, width, n_heads)

    if config.family is None:
        gated = config.values.get("hidden_act") in ("silu", "swish")
        mlp_kind = "gated" if gated else "ungated"
        notes.append(f"The config has no model_type, so by its hidden_act the MLP is taken as {mlp_kind}.")
    else:
        gated = config.family in family_defaults.GATED_MLP
    if config.has_unfamiliar_family:
        notes.append(
            f"transformers does not know {config.family}: its attention is taken to be what these keys usually mean."
        )
    elif config.optional("expert count"):
        notes.append(EXPERTS_NOTE)

    layers = []
    try:
        for index, window in enumerate(layer_windows(config.values, n_layers)):
            if window is None:
                layers.append(_LAYER_WITHOUT_ATTENTION)
                continue
            mlp_weights = None if config.has_unfamiliar_family else _mlp_weights(config, width, index, gated=gated)
            layers.append(replace(attention_layer, mlp_weights=mlp_weights, attention_window=window))
    except TypeError as error:
        raise CircuitsError(f"{config.name} has a setting of the wrong type: {error}") from error
    context = config.optional("context") or None
    require(any(layer.n_heads for layer in layers), f"{config.name} has no layer with attention")
    return Architecture(config.name, width, tuple(layers), context, tuple(notes))


def _require_readable_keys(config: _Config) -> None:
    """Refuse a config whose keys show that reading them in the usual way would give wrong numbers."""
    values = config.values
    if config.has_unfamiliar_family and listed_layer_types(values) is None:
        hints = [key for key in values if _HYBRID_HINT.search(key) and values[key]]
        if values.get("sliding_window") and values.get("use_sliding_window") is not False:
            hints += [key for key in values if _MIXED_WINDOWS_HINT.search(key) and values[key]]
        if hints:
            raise CircuitsError(
                f"transformers does not know {config.family}, and {config.name} does not list its layer types, "
                f"though it sets {hints[0]}: give its sizes explicitly"
            )
    for key in _UNSUPPORTED_KEYS:
        require(not values.get(key), f"{config.name} sets {key}, whose cost is not understood")


def _grouped_attention(config: _Config, width: int, n_heads: int) -> Layer:
    """Describe a layer of multi-head, grouped-query or multi-query attention, as yet without its MLP and window."""
    if config.family in family_defaults.SEPARATE_HEAD_DIM:
        key_width = config.required("head_dim")
    else:
        key_width = config.optional("head_dim", minimum=1) or default_head_dim(width, n_heads)
    if config.family in family_defaults.GROUPED_BY_DEFAULT:
        n_kv_heads = config.required("num_key_value_heads")
    else:
        n_kv_heads = config.optional("num_key_value_heads") or n_heads

    value_width = key_width
    if config.has_unfamiliar_family:  # The familiar families' code ignores these keys.
        if config.values.get("multi_query") and not config.values.get("new_decoder_architecture"):
            n_kv_heads = 1
        if config.values.get("multi_query_attention") is False:
            n_kv_heads = n_heads
        value_width = config.optional("v_head_dim") or key_width

    key_value_width = key_width + value_width
    return Layer(
        attention_weights=grouped_attention_weights(width, n_heads, n_kv_heads, key_value_width),
        mlp_weights=None,
        n_heads=n_heads,
        key_value_width=key_value_width,
        cached_per_token=n_kv_heads * key_value_width,
    )


def _latent_attention(config: _Config, width: int, n_heads: int) -> Layer:
    """Describe a layer of DeepSeek's multi-head latent attention (MLA), as yet without its MLP and window.

    Each token caches one latent vector and one rotary key, for all heads. A head's value, and the part of its key
    without rotary positions, are projected up from the latent. The queries may go through a low rank too.
    """
    latent_width = config.required("kv_lora_rank")
    rotary_width = config.required("qk_rope_head_dim")
    non_rotary_width = config.required("qk_nope_head_dim")
    value_width = config.required("v_head_dim")
    query_rank = config.optional("q_lora_rank")
    key_width = non_rotary_width + rotary_width
    cached_per_token = latent_width + rotary_width

    all_queries_width = n_heads * key_width
    query_weights = query_rank * (width + all_queries_width) if query_rank else width * all_queries_width
    down_weights = width * cached_per_token
    up_weights = latent_width * n_heads * (non_rotary_width + value_width)
    output_weights = n_heads * value_width * width
    return Layer(
        attention_weights=query_weights + down_weights + up_weights + output_weights,
        mlp_weights=None,
        n_heads=n_heads,
        key_value_width=key_width + value_width,
        cached_per_token=cached_per_token,
    )


def _mlp_weights(config: _Config, width: int, layer: int, *, gated: bool) -> int:
    """Count the weights that one token is multiplied by in this layer's MLP or mixture of experts."""
    n_experts = config.optional("expert count")
    require(config.optional("moe_layer_freq") <= 1, f"{config.name} sets moe_layer_freq, whose cost is not understood")
    is_dense = (
        n_experts == 0
        or layer < config.optional("first_k_dense_replace")
        or layer in (config.values.get("mlp_only_layers") or ())
        or (layer + 1) % (config.optional("decoder_sparse_step") or 1) != 0
    )
    if is_dense:
        if config.family in family_defaults.MLP_FOUR_TIMES_WIDTH and not config.optional("MLP width"):
            return mlp_weight_count(width, 4 * width, gated=gated)
        return mlp_weight_count(width, config.required("MLP width"), gated=gated)

    qwen_shared_width = config.optional("shared_expert_intermediate_size")
    n_active_experts = config.required("experts per token") + config.optional("n_shared_experts")
    active_width = n_active_experts * config.required("expert width") + qwen_shared_width
    router_weights = width * n_experts
    if qwen_shared_width:
        router_weights += width  # Qwen's shared expert has a gate of one unit.
    return mlp_weight_count(width, active_width, gated=gated) + router_weights
