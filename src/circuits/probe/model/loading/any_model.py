"""From whatever a caller gives as a model to a bridge."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformer_lens.model_bridge import TransformerBridge

from circuits.errors import require
from circuits.probe.model.bridge.origin import Origin, set_origin
from circuits.probe.model.loading import build_bridge, checkpoints, find_tokenizer, wrap_hf_model
from circuits.probe.model.loading.devices import DeviceMap, choose_device, choose_device_map, choose_dtype, place
from circuits.store import manifest, saved_models

ModelLike: TypeAlias = str | os.PathLike[str] | torch.nn.Module
TOKEN_IDS_ONLY = "a hand-built or trained model works in token ids, and takes no tokenizer"


def for_analysis(model: ModelLike) -> TransformerBridge:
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
    require(device is None or device_map is None, "give a device or a device map, not both")
    spread = None if device_map is None else choose_device_map(device_map)
    if tokenizer is not None:
        with build_bridge.reporting_load_errors("the tokenizer"):
            tokenizer = find_tokenizer.given(tokenizer)
    if isinstance(model, str | os.PathLike):
        name = os.path.expanduser(model)
        if manifest.is_saved(name):
            require(tokenizer is None, TOKEN_IDS_ONLY)
            bridge = place_native_model(
                saved_models.restore(manifest.locate(name, revision), name), device, dtype, device_map
            )
            set_origin(bridge, Origin(revision))
            return bridge
        require(name != "toy" or Path(name).is_dir(), 'the toy is built, not read: pass circuits.load("toy")')
        return checkpoints.read(name, revision, choose_dtype(dtype), spread or {"": choose_device(device)}, tokenizer)
    require(revision is None, "a revision goes with a model's name, not with a model that is already loaded")
    if isinstance(model, TransformerBridge):
        weight = next(model.parameters())
        require(
            (device is None or choose_device(device).type == weight.device.type)
            and (dtype is None or choose_dtype(dtype) == weight.dtype),
            f"this bridge is {weight.dtype} on {weight.device}: move it with its own .to()",
        )
        require(device_map is None, "a bridge stays where it is: give the device map with the model's name")
        require(tokenizer is None, "a bridge keeps its own tokenizer: give one with the model that it was made from")
        return model
    chosen = None if device is None else choose_device(device), None if dtype is None else choose_dtype(dtype)
    return wrap_hf_model.wrap(wrap_hf_model.unwrapped(model), *chosen, spread, tokenizer)


def place_native_model(
    bridge: TransformerBridge,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    device_map: DeviceMap | None,
) -> TransformerBridge:
    """Hand-built and trained models are never split."""
    require(
        device_map is None or isinstance(choose_device_map(device_map), str),
        "a hand-built or trained model runs on one device: give that, and no device map",
    )
    return place(bridge, choose_device(device), choose_dtype(dtype))
