"""Make sure that ALiBi's position bias is added to the attention scores only once.

ALiBi encodes position as a bias on each attention score, which grows with the distance from query to key. In
transformers, Falcon folds this bias into the attention mask, and its default attention reads only the mask. Its eager
attention, which TransformerLens's bridge follows, adds the bias to the scores as well, and so counts it twice.
"""

from typing import Any

import torch
from torch import nn

from circuits.errors import require
from circuits.probe.model.pytorch import weight_storage


def is_counted_twice(bridge: Any) -> bool:
    """Return whether the first attention layer gets the bias both as an argument and inside its mask."""
    attention = bridge.blocks[0]._modules.get("attn")
    if attention is None:
        return False
    attention_kwargs: dict[str, Any] = {}

    def record_kwargs(_module: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        attention_kwargs.update(kwargs)

    device = weight_storage.device_of(bridge.embed.modules(), otherwise=torch.device("cpu"))
    two_tokens = torch.zeros(1, 2, dtype=torch.long, device=device)
    with attention.register_forward_pre_hook(record_kwargs, with_kwargs=True):
        bridge(two_tokens, use_cache=False)
    bias = attention_kwargs.get("alibi")
    mask = attention_kwargs.get("attention_mask")
    if bias is None or mask is None:
        return False
    # The last query sees every key, so its row of the mask is zero unless the bias is in it.
    return bool(bias.any() and mask[..., -1, :].any())


def count_once(bridge: Any) -> None:
    """Zero the `alibi` argument of every attention layer from now on, so that only the mask adds the bias."""
    for block in bridge.blocks:
        block.attn.register_forward_pre_hook(_zero_alibi_argument, with_kwargs=True)


def require_counted_once(bridge: Any) -> None:
    """Refuse a bridge that adds the bias twice, as one that the user made with TransformerLens can."""
    require(
        not is_counted_twice(bridge),
        f"this bridge of {bridge.cfg.model_name} adds ALiBi's bias twice, as transformers' eager attention does: "
        "load the model by its name or folder with circuits.load",
    )


def _zero_alibi_argument(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {"alibi": torch.zeros_like(kwargs["alibi"])}
