"""Turn whatever the user gives as a model into a bridge: TransformerLens's `TransformerBridge`.

The user can give:

- a hub name, or a folder, of a transformers checkpoint or a LoRA adapter;
- the folder of a *native* model: one that this package built by hand or trained, and saved in its own format;
- a transformers or peft model that is already loaded;
- a bridge.
"""

import os
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformer_lens.model_bridge import TransformerBridge

from circuits.errors import require
from circuits.probe.model.bridge.origin import Origin, set_origin
from circuits.probe.model.loading import checkpoints, find_tokenizer, wrap_hf_model
from circuits.probe.model.loading.devices import DeviceMap, parse_device, parse_device_map, parse_dtype
from circuits.probe.model.loading.load_errors import reporting_load_errors
from circuits.store import manifest, saved_models

ModelLike: TypeAlias = str | os.PathLike[str] | torch.nn.Module
TOKEN_IDS_ONLY = "a hand-built or trained model works in token ids, and takes no tokenizer"


def for_analysis(model: ModelLike) -> TransformerBridge:
    """Return the bridge for a model that is passed straight to an analysis.

    Unlike `load`, this does not copy a transformers model's weights if it can share them, and it caches the bridge.
    """
    if isinstance(model, str | os.PathLike | TransformerBridge):
        return load(model)
    return wrap_hf_model.cached_bridge(wrap_hf_model.unwrapped(model))


def load(
    model: ModelLike,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
    tokenizer: Any = None,
) -> TransformerBridge:
    """Return a bridge for the model. This is `circuits.load`, with the same arguments, but without the name "toy"."""
    require(device is None or device_map is None, "give a device or a device map, not both")
    parsed_map = None if device_map is None else parse_device_map(device_map)
    if tokenizer is not None:
        with reporting_load_errors("the tokenizer"):
            tokenizer = find_tokenizer.from_argument(tokenizer)

    if isinstance(model, str | os.PathLike):
        name = os.path.expanduser(model)
        if manifest.holds_saved_model(name):
            require(tokenizer is None, TOKEN_IDS_ONLY)
            bridge = saved_models.load_saved_model(manifest.locate(name, revision), name)
            bridge = place_native_model(bridge, device, dtype, device_map)
            set_origin(bridge, Origin(revision=revision))
            return bridge
        require(name != "toy" or Path(name).is_dir(), 'the toy is built, not read: pass circuits.load("toy")')
        parsed_dtype = parse_dtype(dtype)
        if parsed_map is None:
            whole_model_on_device = {"": parse_device(device)}
            return checkpoints.read(name, revision, parsed_dtype, whole_model_on_device, tokenizer)
        return checkpoints.read(name, revision, parsed_dtype, parsed_map, tokenizer)

    require(revision is None, "a revision goes with a model's name, not with a model that is already loaded")
    if isinstance(model, TransformerBridge):
        _require_device_and_dtype(model, device, dtype)
        require(device_map is None, "a bridge stays where it is: give the device map with the model's name")
        require(tokenizer is None, "a bridge keeps its own tokenizer: give one with the model that it was made from")
        return model

    new_device = None if device is None else parse_device(device)
    new_dtype = None if dtype is None else parse_dtype(dtype)
    return wrap_hf_model.wrap(
        wrap_hf_model.unwrapped(model), device=new_device, dtype=new_dtype, device_map=parsed_map, tokenizer=tokenizer
    )


def _require_device_and_dtype(
    bridge: TransformerBridge, device: str | torch.device | None, dtype: str | torch.dtype | None
) -> None:
    """Refuse a device or a dtype that the user's bridge does not have, since a bridge is never moved."""
    weight = next(bridge.parameters())
    message = f"this bridge is {weight.dtype} on {weight.device}: move it with its own .to()"
    if device is not None:
        requested = parse_device(device)
        require(requested.type == weight.device.type and requested.index in (None, weight.device.index or 0), message)
    require(dtype is None or parse_dtype(dtype) == weight.dtype, message)


def place_native_model(
    bridge: TransformerBridge,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    device_map: DeviceMap | None,
) -> TransformerBridge:
    """Move a hand-built or trained model to a device (by default CUDA if there is one) and a dtype (float32).

    Such a model is never split. A strategy such as "auto" has no effect, and a map from modules to devices is refused.
    """
    require(
        device_map is None or isinstance(parse_device_map(device_map), str),
        "a hand-built or trained model runs on one device: give that, and no device map",
    )
    new_device = parse_device(device)
    new_dtype = parse_dtype(dtype)
    return bridge.to(new_device, print_details=False).to(new_dtype, print_details=False)
