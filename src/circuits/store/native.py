"""The attention-only model, without norms, that is built by hand or trained here."""

from dataclasses import asdict

import torch
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

from circuits import memory, modes
from circuits.store.manifest import Sizes


@modes.ordinary()
def attention_only(sizes: Sizes, name: str) -> TransformerBridge:
    """A bridge in eval mode whose weights are all zero. The caller's random state is left alone."""
    memory.require_room(4 * sizes.numbers, f"the model {name}")
    config = TransformerBridgeConfig(**asdict(sizes), attn_only=True, normalization_type=None, init_weights=False)
    with torch.random.fork_rng(devices=[]):
        model = TransformerBridge.boot_native(config, device="cpu", model_name=name)
    for parameter in model.parameters():
        parameter.detach().zero_()
    return model.eval()
