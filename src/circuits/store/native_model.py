"""Makes TransformerLens's own ("native") transformer, without norms, and gives access to its weights and patterns.

It is a `TransformerBridge` that wraps no transformers model. Every model that is hand-built or trained by this package
is one. The code that builds, trains and saves them leaves it to this module to know where TransformerLens keeps a
weight and what it calls a hook.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

from circuits import memory, torch_modes
from circuits.store.manifest import Sizes

_EMBEDDING_WEIGHTS = ("W_E", "W_pos", "W_U", "b_U")
_ATTENTION_WEIGHTS = ("W_Q", "W_K", "W_V", "W_O", "b_Q", "b_K", "b_V", "b_O")


@torch_modes.default_modes()
def zero_model(sizes: Sizes, name: str) -> TransformerBridge:
    """Make a model on the CPU, in eval mode, whose weights are all zero. The caller's random state is left alone.

    It has ReLU MLPs, or is attention-only if `sizes.d_mlp` is 0.
    """
    memory.require_room(4 * sizes.numbers, f"the model {name}")  # 4 bytes for each float32.
    mlp_settings = {"d_mlp": sizes.d_mlp, "act_fn": "relu"} if sizes.d_mlp else {"d_mlp": None, "attn_only": True}
    config = TransformerBridgeConfig(**(asdict(sizes) | mlp_settings), normalization_type=None, init_weights=False)
    with torch.random.fork_rng(devices=[]):
        model = TransformerBridge.boot_native(config, device="cpu", model_name=name)
    for parameter in model.parameters():
        parameter.detach().zero_()
    return model.eval()


def is_native(model: object) -> bool:
    """Say whether this is TransformerLens's own transformer, and no transformers model or bridge to one."""
    return isinstance(model, TransformerBridge) and model.cfg.architecture == "TransformerLensNative"


def residual_blocks(model: TransformerBridge) -> dict[str, int]:
    """Return the width of each named range of a hand-built model's residual stream, in order. Other models have none.

    They serve only to label the figure of its weights. No analysis may read them, or it could tell such a model apart.
    """
    # Not `getattr`, with which a bridge looks for a missing attribute on the model that it wraps.
    return dict(vars(model).get("_residual_blocks", {}))


def set_residual_blocks(model: TransformerBridge, blocks: Mapping[str, int]) -> None:
    """Keep the blocks' names and widths on the model itself, so that a copy of the model has them too."""
    vars(model)["_residual_blocks"] = dict(blocks)


def embedding_weights(model: TransformerBridge) -> dict[str, Tensor]:
    """Return writable views of the weights outside the layers: W_E, W_pos, W_U and b_U."""
    return {name: getattr(model, name) for name in _EMBEDDING_WEIGHTS}


def layer_weights(model: TransformerBridge) -> list[dict[str, Tensor]]:
    """Return writable views of each layer's weights: W_Q to W_O with their biases, and the MLP's if there is one.

    The model's own `W_Q` and the like will not do for writing: they are stacked copies.
    """
    layers = []
    for block in model.blocks:
        views = {name: getattr(block.attn, name) for name in _ATTENTION_WEIGHTS}
        if not model.cfg.attn_only:
            views |= _mlp_weights(block)
        layers.append(views)
    return layers


def _mlp_weights(block: Any) -> dict[str, Tensor]:
    """Return writable views of the MLP's weights in one of `model.blocks`, shaped for `x @ W_in + b_in`."""
    linear_in = block.mlp._modules["in"].original_component
    linear_out = block.mlp._modules["out"].original_component
    return {"W_in": linear_in.weight.T, "b_in": linear_in.bias, "W_out": linear_out.weight.T, "b_out": linear_out.bias}


@torch_modes.default_modes()
def set_weights(model: TransformerBridge, arrays: Mapping[str, np.ndarray]) -> None:
    """Copy arrays, named "W_E", "W_Q" and so on, into the model. Weights without an array keep their values.

    An array for a weight of the layers holds all layers along its first axis.
    """
    for name, weight in embedding_weights(model).items():
        if name in arrays:
            weight.copy_(torch.from_numpy(arrays[name]))
    for layer, weights in enumerate(layer_weights(model)):
        for name, weight in weights.items():
            if name in arrays:
                weight.copy_(torch.from_numpy(arrays[name][layer]))


@torch_modes.default_modes()
def logits_and_patterns(
    model: TransformerBridge, tokens: Int[Tensor, "pos"]
) -> tuple[Float[Tensor, "pos vocab"], list[Float[Tensor, "head query key"]]]:
    """Run the model on one sequence, and return its logits and each layer's attention patterns."""
    logits, cache = model.run_with_cache(tokens[None], names_filter=lambda name: name.endswith("hook_pattern"))
    return logits[0], [cache["pattern", layer][0] for layer in range(model.cfg.n_layers)]
