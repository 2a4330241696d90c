"""ALiBi's bias, counted once.

Falcon adds the bias to its attention mask, which is all that its default attention reads. Its eager attention, which
the bridge follows, adds it to the scores as well.
"""

from typing import Any

import torch
from torch import nn

from circuits.errors import require
from circuits.probe.model.pytorch import weight_storage


def is_counted_twice(bridge: Any) -> bool:
    """Whether the first attention layer is given a bias both by itself and inside its mask."""
    attention = bridge.blocks[0]._modules.get("attn")
    if attention is None:
        return False
    given: dict[str, Any] = {}
    device = weight_storage.device_of(bridge.embed.modules(), torch.device("cpu"))
    note = attention.register_forward_pre_hook(lambda _module, _args, kwargs: given.update(kwargs), with_kwargs=True)
    with note:
        bridge(torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
    bias, mask = given.get("alibi"), given.get("attention_mask")
    return bias is not None and mask is not None and bool(bias.any() and mask[..., -1, :].any())


def count_once(bridge: Any) -> None:
    """Leaves the bias to the mask, in every layer."""
    for block in bridge.blocks:
        block.attn.register_forward_pre_hook(_without_bias, with_kwargs=True)


def require_counted_once(bridge: Any) -> None:
    require(
        not is_counted_twice(bridge),
        f"this bridge of {bridge.cfg.model_name} adds ALiBi's bias twice, as transformers' eager attention does: "
        "load the model by its name or folder with circuits.load",
    )


def _without_bias(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {"alibi": torch.zeros_like(kwargs["alibi"])}
