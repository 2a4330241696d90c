"""Precisions and devices, as users name them."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

import accelerate
import torch
from transformer_lens.model_bridge import TransformerBridge

from circuits.errors import CircuitsError, CircuitsWarning, require, require_choice
from circuits.store import disk

DeviceMap: TypeAlias = str | Mapping[str, str | int | torch.device]
DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHORT_DTYPES = {"fp32": "float32", "fp64": "float64", "bf16": "bfloat16", "fp16": "float16"}
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def choose_dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    name = str(dtype or "float32").lower().removeprefix("torch.")
    name = _SHORT_DTYPES.get(name, name)
    require_choice("dtype", name, DTYPES)
    return DTYPES[name]


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(str(device).lower())
    except RuntimeError as error:
        raise CircuitsError(f"device must be cpu, cuda, cuda:N or mps, not {device!r}") from error
    if chosen.type == "mps":
        warnings.warn("MPS is untested here: check its results on the CPU", CircuitsWarning, stacklevel=2)
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    require((chosen.index or 0) < present.get(chosen.type, 0), f"the device {device} is not available on this machine")
    return chosen


def place(bridge: TransformerBridge, device: torch.device, dtype: torch.dtype) -> TransformerBridge:
    return bridge.to(device, print_details=False).to(dtype, print_details=False)


def choose_device_map(device_map: DeviceMap) -> str | dict[str, str | int]:
    """One of accelerate's strategies; or a device for each module, as a dict, as JSON or in a JSON file."""
    if isinstance(device_map, str):
        if (word := device_map.strip().lower()) in STRATEGIES:
            return word
        if word.startswith("{"):
            try:
                device_map = json.loads(device_map)
            except json.JSONDecodeError as error:
                raise CircuitsError(f"the device map is not valid JSON: {error}") from error
        elif word.endswith(".json"):
            device_map = disk.read_json(device_map)
        elif word.startswith(("cpu", "cuda", "mps", "disk")):
            device_map = {"": word}
    require(
        isinstance(device_map, Mapping) and device_map,
        f"a device map is one of {', '.join(STRATEGIES)}, or maps modules to devices, not {device_map!r}",
    )
    return {str(module): _one_place(place) for module, place in dict(device_map).items()}  # type: ignore[arg-type]


def _one_place(place: object) -> str | int:
    name = str(place).strip().lower()
    if name == "disk":
        return name
    device = choose_device(f"cuda:{name}" if name.isdigit() else name)
    return (device.index or 0) if device.type == "cuda" else device.type


def with_tied_together(device_map: dict[str, Any], tied: Mapping[str, str]) -> dict[str, Any]:
    """The map, with each weight that is `tied` to another put where that one is. A checkpoint holds only the other."""

    def place_of(weight: str) -> Any:
        owners = [module for module in device_map if module == "" or f"{weight}.".startswith(f"{module}.")]
        return device_map[max(owners, key=len)] if owners else None

    apart = {alias: place_of(weight) for alias, weight in tied.items() if place_of(alias) != place_of(weight)}
    return device_map | {alias.rpartition(".")[0]: place for alias, place in apart.items() if place is not None}


def dispatch(model: Any, device_map: str | dict[str, Any]) -> None:
    if isinstance(device_map, str):
        whole = list(model._no_split_modules or ())
        even = accelerate.utils.get_balanced_memory(model, None, whole, low_zero=device_map == "balanced_low_0")
        device_map = accelerate.infer_auto_device_map(model, None if device_map == "sequential" else even, whole)
    spill = tempfile.TemporaryDirectory(prefix="circuits-")
    if device_map == {"": "disk"}:  # accelerate finds no weights under the empty name.
        device_map = {name: "disk" for name, _ in model.named_children()}
    accelerate.dispatch_model(model, device_map, offload_dir=spill.name, skip_keys=model._skip_keys_device_placement)
    vars(model)["_offload_folder"] = spill  # It is removed when the model goes.
