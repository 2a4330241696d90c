"""Measures the sizes that decide a model's cost (an `Architecture`) on the model that transformers builds for a config.

This serves configs whose keys alone do not tell them, and is the one part of `circuits.cost` that loads torch.

1. Build the model on the meta device, and give it weights of zeros that take no memory.
2. Count each layer's weights by their shapes, which gives the FLOPs.
3. Run it on two tokens, and see what each layer puts into the cache.
"""

import copy
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from circuits.cost.architecture import EXPERTS_NOTE, LATENT_ATTENTION_NOTE, Architecture, Layer
from circuits.cost.attention_windows import AttentionWindow, layer_windows, listed_layer_types, text_config_values
from circuits.errors import CircuitsError, one_line, require

_N_TOKENS = 2  # The length of the run that fills the cache.
_LARGE_TENSOR = 100_000  # Numbers. From this size on, a tensor is neither stored nor computed with.
# The names of a block's child that mixes positions: its attention, or a recurrence or convolution in its place.
_MIXER_NAME = re.compile("attn|attention|mixer|mamba|conv|temporal")
# The names of parameters that can have two dimensions, and that no token is multiplied by as a matrix.
_ELEMENTWISE_NAME = re.compile("bias|A_log|norm")
_EXPERTS_PER_TOKEN_KEYS = (
    "num_experts_per_tok",
    "experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_k",
    "moe_top_k",
)


def measure_architecture(
    outer_values: Mapping[str, Any], text_values: Mapping[str, Any], name: str
) -> Architecture | None:
    """Measure the model for a config.json's content, or return None if transformers does not know its `model_type`.

    `text_values` is the text model's part of a multimodal config, and otherwise the same as `outer_values`.
    """
    values = text_values if text_values.get("model_type") else outer_values
    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    verbosity = transformers.logging.get_verbosity()
    try:
        transformers.logging.set_verbosity_error()
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            config_class = transformers.CONFIG_MAPPING[values["model_type"]]
            config = config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(dict(values))))
            return _measure_model(config, name)
    except CircuitsError:
        raise
    except MemoryError as error:
        raise CircuitsError(f"memory ran out while transformers built {name}") from error
    except Exception as error:  # A config can be wrong in more ways than transformers has exception types.
        raise CircuitsError(
            f"transformers cannot build {name}: {one_line(error)}; give its sizes explicitly"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _measure_model(outer_config: Any, name: str) -> Architecture:
    """Build and measure the text model of a transformers config object."""
    config = outer_config.get_text_config(decoder=True)
    values = text_config_values(outer_config)
    not_understood = f"the cost of {name} is not understood"
    is_encoder = config.model_type in transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    require(not is_encoder and not outer_config.is_encoder_decoder, f"{not_understood}: it is no plain decoder")

    n_layers = config.num_hidden_layers
    model = _weightless_model(config)
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == n_layers)
    with _SkipLargeOperations():
        output = model(torch.zeros(1, _N_TOKENS, dtype=torch.long), use_cache=True)
    cache: Any = getattr(output, "past_key_values", None)
    require(hasattr(cache, "layers"), f"{not_understood}: transformers returns no cache for it")

    layer_types = listed_layer_types(values)
    layers = []
    for index, (block, window) in enumerate(zip(blocks, layer_windows(values, n_layers), strict=True)):
        layer_cache = vars(cache.layers[index]) if index < len(cache.layers) else {}
        if layer_types is None and layer_cache.get("keys") is None:
            window = None  # Where no layer types are listed, a layer that caches no keys has no attention.
        layer = _measure_layer(config.per_layer_config[index], block, layer_cache, window)
        if layer_types is not None and layer_types[index] == "linear_attention" and not layer.state_size:
            layer = replace(layer, state_size=None)  # The model keeps this state outside the cache's layers.
        layers.append(layer)
    require(any(layer.cached_per_token for layer in layers), f"{not_understood}: it has no layer with attention")

    return Architecture(
        name=name,
        width=config.hidden_size,
        layers=tuple(layers),
        context=getattr(config, "max_position_embeddings", None) or values.get("max_seq_len"),
        notes=_notes(values, layers),
        sparse="indexed_attention" in (layer_types or ()) or bool(values.get("index_topk")),
    )


def _notes(values: Mapping[str, Any], layers: list[Layer]) -> tuple[str, ...]:
    """Return the sentences that tell the user how this model's unusual parts are counted."""
    notes = []
    if values.get("kv_lora_rank"):
        notes.append(LATENT_ATTENTION_NOTE)
    if any(values.get(key) for key in _EXPERTS_PER_TOKEN_KEYS):
        notes.append(EXPERTS_NOTE)
    if any(layer.n_heads > 0 and layer.cached_per_token == 0 for layer in layers):
        notes.append("Some layers use the keys and values of an earlier one, and cache none.")
    return tuple(notes)


def _measure_layer(
    config: Any, block: nn.Module, layer_cache: Mapping[str, Any], window: AttentionWindow | None
) -> Layer:
    """Measure one block. `layer_cache` holds the attributes of its cache, and `window` is None without attention."""
    cached_per_token, state_size = _cache_sizes(layer_cache)
    n_heads = 0
    key_value_width = 0
    if window is not None:
        n_heads = _head_count(config, block)
        key_value_width = _key_value_width(config, layer_cache, has_cache=cached_per_token > 0)
        if cached_per_token > 0:
            cached_per_token -= _redundant_per_token(config, layer_cache, key_value_width)
    attention_weights, mlp_weights = _weight_counts(config, block)
    return Layer(
        attention_weights=attention_weights,
        mlp_weights=mlp_weights,
        n_heads=n_heads,
        key_value_width=key_value_width,
        cached_per_token=cached_per_token,
        attention_window=AttentionWindow() if window is None else window,
        state_size=state_size,
    )


def _cache_sizes(layer_cache: Mapping[str, Any]) -> tuple[int, int]:
    """Count the numbers that a layer caches for each token, and those in its convolutional and recurrent states."""
    growing_size = 0
    state_size = 0
    for attribute, value in layer_cache.items():
        if attribute.startswith("_"):
            continue
        size = sum(leaf.numel() for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.ndim > 1)
        if attribute.endswith("_states"):  # Such as `conv_states` and `recurrent_states`.
            state_size += size
        else:
            growing_size += size
    return growing_size // _N_TOKENS, state_size


def _head_count(config: Any, block: nn.Module) -> int:
    heads_per_layer = getattr(config, "num_attention_heads_per_layer", None)
    if not heads_per_layer:
        return config.num_attention_heads
    layer_index = next(module.layer_idx for module in block.modules() if hasattr(module, "layer_idx"))
    return heads_per_layer[layer_index]


def _key_value_width(config: Any, layer_cache: Mapping[str, Any], *, has_cache: bool) -> int:
    """Return the width of one head's key and value together."""
    if getattr(config, "kv_lora_rank", None):  # Multi-head latent attention (MLA).
        return config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
    if has_cache:
        return layer_cache["keys"].shape[-1] + layer_cache["values"].shape[-1]
    return 2 * config.head_dim  # The layer uses the keys and values of an earlier one.


def _redundant_per_token(config: Any, layer_cache: Mapping[str, Any], key_value_width: int) -> int:
    """Count the numbers by which transformers' keys and values for one token exceed what the architecture needs."""
    stored = (layer_cache["keys"].numel() + layer_cache["values"].numel()) // _N_TOKENS
    if getattr(config, "kv_lora_rank", None):  # Latent attention (MLA) needs only the latent and the rotary key.
        return stored - (config.kv_lora_rank + config.qk_rope_head_dim)
    n_kv_heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_kv_heads", None)
    if isinstance(n_kv_heads, int):  # Some code caches a copy of a shared key for each head.
        return max(0, stored - n_kv_heads * key_value_width)
    return 0


def _weight_counts(config: Any, block: nn.Module) -> tuple[int | None, int | None]:
    """Count the weights that a token is multiplied by: those of the block's attention or other mixer, and its MLP's.

    Both are None if the block has a matrix whose use is not understood.
    """
    experts_per_token = next(
        (getattr(config, key) for key in _EXPERTS_PER_TOKEN_KEYS if getattr(config, key, None)), None
    )
    mixer_weights = 0
    mlp_weights = 0
    for path, weight in block.named_parameters():
        module_path, _, parameter_name = path.rpartition(".")
        module = block.get_submodule(module_path)
        if weight.ndim < 2 or _ELEMENTWISE_NAME.search(path) or isinstance(module, nn.Embedding):
            continue
        if re.search(r"experts\.\d", path):  # Each expert is a module of its own.
            return None, None
        is_stack_of_experts = weight.ndim == 3 and not isinstance(module, nn.Conv1d)
        if is_stack_of_experts:
            if not isinstance(experts_per_token, int):
                return None, None
            mlp_weights += experts_per_token * weight[0].numel()
        elif parameter_name != "weight":
            return None, None
        elif _MIXER_NAME.search(path.split(".")[0]):
            mixer_weights += weight.numel()
        else:
            mlp_weights += weight.numel()
    return mixer_weights, mlp_weights


def _weightless_model(config: Any) -> nn.Module:
    """Build the model on the CPU, with weights of zeros of which only the small ones take memory."""
    has_lm_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto_class = transformers.AutoModelForCausalLM if has_lm_head else transformers.AutoModel
    with torch.device("meta"):
        model = auto_class.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: _cheap_zeros_like(tensor) for name, tensor in tensors.items() if tensor is not None})
    return model.eval()


def _cheap_zeros_like(tensor: Tensor) -> Tensor:
    """Return zeros of the tensor's shape. If it is large, they are a single zero, expanded with strides of 0."""
    if tensor.numel() < _LARGE_TENSOR:
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)


def _is_large_expanded_zero(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() >= _LARGE_TENSOR and value.stride()[-1] == 0


class _SkipLargeOperations(TorchDispatchMode):
    """Inside this mode, an operation on a large weight only works out the shape of its result, and returns zeros."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or not any(map(_is_large_expanded_zero, tree_leaves(args))):
            return op(*args, **kwargs)
        meta_args = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args)
        return tree_map_only(Tensor, _cheap_zeros_like, op(*meta_args, **kwargs))
