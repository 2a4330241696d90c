"""`circuits.load`: get any supported model as TransformerLens's `TransformerBridge`.

This file adds one name to the general loader: "toy", a two-layer induction model whose weights are written by hand.
"""

from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge

from circuits import torch_modes
from circuits.errors import require
from circuits.handbuilt import induction_model
from circuits.probe.model.loading import any_model
from circuits.probe.model.loading.devices import DeviceMap

TOY = "toy"


@torch_modes.default_modes()  # No gradients, autocast or inference mode; new tensors are float32, on the CPU.
def load(
    model: any_model.ModelLike,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
    tokenizer: Any = None,
) -> TransformerBridge:
    """Load a model as a TransformerLens `TransformerBridge`, which every analysis accepts.

    Analyses also take a name or a transformers model directly. Load it first to read it only once, or to choose its
    revision, device or dtype.

    Args:
        model: A name on the Hugging Face hub; a folder with a checkpoint, a LoRA adapter or a model from
            `circuits.save`; a transformers or peft model, which is copied; a bridge, which is returned as it is; or
            "toy", a hand-built induction model. A folder named toy is "./toy".
        revision: A branch, tag or commit on the hub, or a checkpoint of a `circuits.train` run, such as "step80".
        device: "cpu", "cuda", "cuda:N", "mps", or "auto": CUDA if there is one, and else the CPU. The default is
            "auto", except that the copy of a transformers model stays on that model's device.
        dtype: "float32", "float64", "bfloat16" or "float16", or the torch dtype. The default is float32, whatever the
            checkpoint's.
        device_map: Spreads the layers over devices and the disk, as in transformers, in place of `device`: a strategy
            such as "auto", or a dict from modules to devices.
        tokenizer: A transformers tokenizer, or its hub name or folder, for a model whose own cannot be found.

    Returns:
        The bridge, with any LoRA adapters merged into its weights, unless those are quantised or already offloaded.

    Caveats:
        Only decoder-only language models load, and only if TransformerLens reproduces their logits: on the token ids 0
        to 11, the norm of the difference must be at most 0.1% of the norm of the mean-centred logits (more on a GPU
        that forces TF32). A repository's own code is never run. A model without a tokenizer works on token ids, but not
        on text. A transformers model that is quantised, offloaded or on several devices keeps its dtype and devices,
        and shares its weights with the bridge. In 16 bits, rounding can hide the effects that analyses measure.

    Example:
        >>> import circuits
        >>> model = circuits.load("toy", device="cpu", dtype="float64")
        >>> model.cfg.n_layers, next(model.parameters()).dtype
        (2, torch.float64)
    """
    if isinstance(model, str) and model == TOY:
        require(revision is None, f"the toy has no revision {revision!r}")
        require(tokenizer is None, any_model.TOKEN_IDS_ONLY)
        # A "native" model is one that this package builds or trains, and so is no transformers model.
        return any_model.place_native_model(induction_model(), device, dtype, device_map)
    return any_model.load(
        model, revision=revision, device=device, dtype=dtype, device_map=device_map, tokenizer=tokenizer
    )
