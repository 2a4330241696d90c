"""The attention-only model, without norms, that is built by hand or trained here."""

from dataclasses import asdict, dataclass

import torch
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

from circuits.errors import require, require_count

MAX_NUMBERS = 500_000_000


@dataclass(frozen=True)
class Sizes:
    n_layers: int
    n_heads: int
    d_model: int
    d_head: int
    d_vocab: int
    n_ctx: int

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            require_count(name, value)
        layer = 4 * self.n_heads * self.d_model * self.d_head + self.n_ctx**2  # weights, and the causal mask
        numbers = self.n_layers * layer + (2 * self.d_vocab + self.n_ctx) * self.d_model
        require(numbers <= MAX_NUMBERS, f"this model would hold {numbers:,} numbers; the limit is {MAX_NUMBERS:,}")


def attention_only(sizes: Sizes, name: str) -> TransformerBridge:
    """A bridge in eval mode whose weights are all zero. The caller's random state is left alone."""
    config = TransformerBridgeConfig(**asdict(sizes), attn_only=True, normalization_type=None, init_weights=False)
    with torch.random.fork_rng(devices=[]):
        model = TransformerBridge.boot_native(config, device="cpu", model_name=name)
    for parameter in model.parameters():
        parameter.detach().zero_()
    return model.eval()
