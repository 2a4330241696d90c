"""The model without norms that is built by hand or trained here."""

from dataclasses import asdict
from typing import Any

import torch
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

from circuits import memory, torch_modes
from circuits.store.manifest import Sizes


@torch_modes.default_modes()
def blank(sizes: Sizes, name: str) -> TransformerBridge:
    """A bridge in eval mode whose weights are all zero. The caller's random state is left alone."""
    memory.require_room(4 * sizes.numbers, f"the model {name}")
    mlp = {"d_mlp": sizes.d_mlp, "act_fn": "relu"} if sizes.d_mlp else {"d_mlp": None, "attn_only": True}
    config = TransformerBridgeConfig(**asdict(sizes) | mlp, normalization_type=None, init_weights=False)
    with torch.random.fork_rng(devices=[]):
        model = TransformerBridge.boot_native(config, device="cpu", model_name=name)
    for parameter in model.parameters():
        parameter.detach().zero_()
    return model.eval()


def mlp_weights(block: Any) -> dict[str, torch.Tensor]:
    """Writable views, for vectors that are rows."""
    first, last = (block.mlp._modules[name].original_component for name in ("in", "out"))
    return {"W_in": first.weight.T, "b_in": first.bias, "W_out": last.weight.T, "b_out": last.bias}
