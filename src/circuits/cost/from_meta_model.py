"""An `Architecture` read off transformers' own model for a config. This is the one part of `cost` that loads torch.

The model is built without memory for its weights. Their shapes give the FLOPs, and a pass over two tokens shows
what each layer puts into the cache.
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

from circuits.cost.architecture import EXPERTS, LATENT, Architecture, Layer
from circuits.cost.attention_windows import AttentionWindow, layer_kinds, layer_windows, settings
from circuits.errors import CircuitsError, one_line, require

_TOKENS, _LARGE = 2, 100_000
_MIXING = re.compile("attn|attention|mixer|mamba|conv|temporal")
_PER_TOKEN = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k", "moe_top_k")


def architecture(values: Mapping[str, Any], text: Mapping[str, Any], name: str) -> Architecture | None:
    """None if transformers knows neither the model nor its text part."""
    known = [part for part in (values, text) if part.get("model_type") in transformers.CONFIG_MAPPING]
    if not known or (text.get("model_type") and text not in known):
        return None
    verbosity = transformers.logging.get_verbosity()
    try:
        transformers.logging.set_verbosity_error()
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            kind = transformers.CONFIG_MAPPING[known[-1]["model_type"]]
            config = kind.from_dict(kind._decode_special_floats(copy.deepcopy(dict(known[-1]))))
            return _measure(config, name)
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


def _measure(whole: Any, name: str) -> Architecture:
    config, values = whole.get_text_config(decoder=True), settings(whole)
    decoder = config.model_type not in transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    require(decoder and not whole.is_encoder_decoder, f"the cost of {name} is not understood: it is no plain decoder")
    count, model = config.num_hidden_layers, _hollow(config)
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == count)
    with _Weightless():
        cache = getattr(model(torch.zeros(1, _TOKENS, dtype=torch.long), use_cache=True), "past_key_values", None)
    require(hasattr(cache, "layers"), f"the cost of {name} is not understood: transformers returns no cache for it")

    layers, sights, kinds = [], layer_windows(values, count), layer_kinds(values)
    for at, (block, sight) in enumerate(zip(blocks, sights, strict=True)):
        kept = vars(cache.layers[at]) if at < len(cache.layers) else {}  # type: ignore[union-attr]
        layers.append(
            _layer(
                config.per_layer_config[at],
                block,
                kept,
                sight if layer_kinds(values) or kept.get("keys") is not None else None,
            )
        )
        if kinds and kinds[at] == "linear_attention" and not layers[-1].state:  # It is kept somewhere of its own.
            layers[-1] = replace(layers[-1], state=None)
    require(
        any(layer.cached for layer in layers), f"the cost of {name} is not understood: it has no layer with attention"
    )
    notes = {
        LATENT: values.get("kv_lora_rank"),
        EXPERTS: any(values.get(key) for key in _PER_TOKEN),
        "Some layers use the keys and values of an earlier one, and cache none.": any(
            one.heads and not one.cached for one in layers
        ),
    }
    sparse = "indexed_attention" in (layer_kinds(values) or ()) or bool(values.get("index_topk"))
    context = getattr(config, "max_position_embeddings", None) or values.get("max_seq_len")
    return Architecture(name, config.hidden_size, tuple(layers), context, tuple(filter(notes.get, notes)), sparse)


def _layer(config: Any, block: nn.Module, kept: Mapping[str, Any], sight: AttentionWindow | None) -> Layer:
    def numbers(states: bool) -> int:
        chosen = [value for key, value in kept.items() if key.endswith("_states") == states and key[0] != "_"]
        return sum(one.numel() for one in tree_leaves(chosen) if isinstance(one, Tensor) and one.ndim > 1)

    cached, width = numbers(states=False) // _TOKENS, 0
    own = sum(kept[part].numel() for part in ("keys", "values")) // _TOKENS if cached else 0
    if sight and getattr(config, "kv_lora_rank", None):
        width = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
        cached += config.kv_lora_rank + config.qk_rope_head_dim - own if cached else 0
    elif sight:
        width = kept["keys"].shape[-1] + kept["values"].shape[-1] if cached else 2 * config.head_dim
        groups = getattr(config, "num_key_value_heads", None) or getattr(config, "num_kv_heads", None)
        if cached and isinstance(groups, int):  # Some code caches a copy of a shared key for each head.
            cached -= max(0, own - groups * width)
    per_layer = getattr(config, "num_attention_heads_per_layer", None)
    attending = (module for module in block.modules() if hasattr(module, "layer_idx"))
    heads = per_layer[next(attending).layer_idx] if per_layer else config.num_attention_heads
    return Layer(
        *_weights(config, block), heads * bool(sight), width, cached, sight or AttentionWindow(), numbers(states=True)
    )


def _weights(config: Any, block: nn.Module) -> tuple[int | None, int | None]:
    """Those of its attention or other mixer, and the rest. Not known if it has a matrix that is not understood."""
    counts, chosen = [0, 0], next((getattr(config, key) for key in _PER_TOKEN if getattr(config, key, None)), None)
    for name, weight in block.named_parameters():
        path, _, own = name.rpartition(".")
        owner = block.get_submodule(path)
        if weight.ndim < 2 or re.search("bias|A_log|norm", name) or isinstance(owner, nn.Embedding):
            continue
        experts = weight.ndim == 3 and not isinstance(owner, nn.Conv1d)
        if (
            (experts and not isinstance(chosen, int))
            or re.search(r"experts\.\d", name)
            or not (experts or own == "weight")
        ):
            return None, None
        mixing = _MIXING.search(name.split(".")[0]) and not experts
        counts[not mixing] += weight[0].numel() * chosen if experts else weight.numel()  # type: ignore[operator]
    return counts[0], counts[1]


def _hollow(config: Any) -> nn.Module:
    """Every weight is one zero, seen through strides of zero."""
    auto = (
        transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        else transformers.AutoModel
    )
    with torch.device("meta"):
        model = auto.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update({name: _zeros(tensor) for name, tensor in tensors.items() if tensor is not None})
    return model.eval()


def _zeros(like: Tensor) -> Tensor:
    small = like.numel() < _LARGE
    return torch.zeros(like.shape if small else (), dtype=like.dtype).expand(like.shape)


class _Weightless(TorchDispatchMode):
    """An operation on a large weight only works out the shape of its result."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [one for one in tree_leaves(args) if isinstance(one, Tensor)]
        if op.is_view or not any(one.numel() >= _LARGE and not any(one.stride()[-1:]) for one in tensors):
            return op(*args, **kwargs)
        shapes = op(*tree_map_only(Tensor, lambda one: one.to("meta"), args), **kwargs)
        return tree_map_only(Tensor, _zeros, shapes)
