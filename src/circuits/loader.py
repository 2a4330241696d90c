"""The public loader: everything that the probe loads, and the name `toy`."""

from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge

from circuits import torch_modes
from circuits.errors import require
from circuits.handbuilt import induction_model
from circuits.probe.model.loading import any_model
from circuits.probe.model.loading.devices import DeviceMap

TOY = "toy"


@torch_modes.default_modes()
def load(
    model: any_model.ModelLike,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
    tokenizer: Any = None,
) -> TransformerBridge:
    """A bridge from a hub name, a folder, a transformers or peft model, a bridge, or `"toy"`.

    Weights are float32, on CUDA if there is one, unless asked otherwise. A transformers model is
    copied, and stays on its device. A bridge is returned as it is. A folder named toy is `"./toy"`.

    `device_map` spreads the layers over devices and the disk, as in transformers: `"auto"`, or a dict.
    `tokenizer` is one of transformers', a name or a folder, for a model whose own cannot be found.
    """
    if isinstance(model, str) and model == TOY:
        require(revision is None, f"the toy has no revision {revision!r}")
        require(tokenizer is None, any_model.TOKEN_IDS_ONLY)
        return any_model.place_native_model(induction_model(), device, dtype, device_map)
    return any_model.load(
        model, revision=revision, device=device, dtype=dtype, device_map=device_map, tokenizer=tokenizer
    )
