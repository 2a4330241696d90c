"""Parse the user's `dtype`, `device` and `device_map` options, and spread a model over devices.

A device map is accelerate's: the name of a strategy such as "auto", or a dict from the names of modules to a GPU's
number, "cpu" or "disk". The empty name stands for the whole model. The strategies "auto" and "balanced" share the model
evenly among the GPUs, "balanced_low_0" spares GPU 0, and "sequential" fills one GPU after another. What does not fit
goes to the CPU, and then to the disk.
"""

import json
import tempfile
from collections.abc import Mapping
from typing import Any, TypeAlias

import accelerate
import torch

from circuits.errors import CircuitsError, require, require_choice, warn
from circuits.store import disk

DeviceMap: TypeAlias = str | Mapping[str, str | int | torch.device]
DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPE_ABBREVIATIONS = {"fp32": "float32", "fp64": "float64", "bf16": "bfloat16", "fp16": "float16"}
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    """Return the torch dtype for a name such as "bfloat16" or "bf16". The default is float32."""
    if not dtype:
        return torch.float32
    name = str(dtype).lower().removeprefix("torch.")
    name = _DTYPE_ABBREVIATIONS.get(name, name)
    require_choice("dtype", name, DTYPES)
    return DTYPES[name]


def parse_device(device: str | torch.device | None) -> torch.device:
    """Return the torch device of this name, and refuse one that the machine lacks.

    None and "auto" both mean CUDA if there is one, and else the CPU.
    """
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        parsed = torch.device(str(device).lower())
    except RuntimeError as error:
        raise CircuitsError(f"device must be cpu, cuda, cuda:N or mps, not {device!r}") from error
    if parsed.type == "mps":
        warn("MPS is untested here: check its results on the CPU")
    require(_device_index(parsed) < _device_count(parsed.type), f"the device {device} is not available on this machine")
    return parsed


def _device_index(device: torch.device) -> int:
    return 0 if device.index is None else device.index


def _device_count(device_type: str) -> int:
    if device_type == "cuda":
        return torch.cuda.device_count()
    if device_type == "cpu" or (device_type == "mps" and torch.backends.mps.is_available()):
        return 1
    return 0


def parse_device_map(device_map: DeviceMap) -> str | dict[str, str | int]:
    """Return a device map as accelerate takes it: a strategy's name, or a dict whose devices this machine has.

    The user may also give the dict as JSON text or as the path of a JSON file, or give one device for all modules.
    """
    if isinstance(device_map, str):
        text = device_map.strip().lower()
        if text in STRATEGIES:
            return text
        if text.startswith("{"):
            try:
                device_map = json.loads(device_map)
            except json.JSONDecodeError as error:
                raise CircuitsError(f"the device map is not valid JSON: {error}") from error
        elif text.endswith(".json"):
            device_map = disk.read_json(device_map)
        elif text.startswith(("cpu", "cuda", "mps", "disk")):
            device_map = {"": text}
    if not isinstance(device_map, Mapping) or not device_map:
        raise CircuitsError(
            f"a device map is one of {', '.join(STRATEGIES)}, or maps modules to devices, not {device_map!r}"
        )
    return {str(module): _parse_map_entry(device) for module, device in device_map.items()}


def _parse_map_entry(entry: object) -> str | int:
    """Return a device as accelerate writes it in a map: a GPU's number, "cpu", "mps" or "disk"."""
    name = str(entry).strip().lower()
    if name == "disk":
        return name
    device = parse_device(f"cuda:{name}" if name.isdigit() else name)
    return _device_index(device) if device.type == "cuda" else device.type


def with_tied_weights_together(device_map: dict[str, Any], tied_weights: Mapping[str, str]) -> dict[str, Any]:
    """Return the map with each tied weight's module on the device of the weight that it is tied to.

    `tied_weights` is as in transformers, such as `{"lm_head.weight": "model.embed_tokens.weight"}`. A checkpoint holds
    only the second of each pair, so the first cannot be loaded onto a different device.
    """
    moved = {}
    for tied_name, stored_name in tied_weights.items():
        device = _mapped_device(device_map, stored_name)
        if device is not None and device != _mapped_device(device_map, tied_name):
            module_name = tied_name.rpartition(".")[0]
            moved[module_name] = device
    return device_map | moved


def _mapped_device(device_map: dict[str, Any], weight_name: str) -> Any:
    """Return the device of the innermost module in the map that contains this weight, or None if none does."""
    containing = [module for module in device_map if module == "" or f"{weight_name}.".startswith(f"{module}.")]
    return device_map[max(containing, key=len)] if containing else None


def dispatch(model: Any, device_map: str | dict[str, Any]) -> None:
    """Spread a loaded transformers model over devices, in place. What goes to the disk goes to a temporary folder."""
    if isinstance(device_map, str):
        device_map = _map_for_strategy(model, device_map)
    if device_map == {"": "disk"}:  # accelerate finds no weights under the empty name.
        device_map = {name: "disk" for name, _ in model.named_children()}
    offload_folder = tempfile.TemporaryDirectory(prefix="circuits-")
    accelerate.dispatch_model(
        model, device_map, offload_dir=offload_folder.name, skip_keys=model._skip_keys_device_placement
    )
    # A `TemporaryDirectory` is deleted once nothing refers to it. This attribute makes it last as long as the model.
    vars(model)["_offload_folder"] = offload_folder


def _map_for_strategy(model: Any, strategy: str) -> dict[str, Any]:
    unsplittable = list(model._no_split_modules or ())
    max_memory = None  # Each device is filled before the next is used.
    if strategy != "sequential":
        max_memory = accelerate.utils.get_balanced_memory(
            model, no_split_module_classes=unsplittable, low_zero=strategy == "balanced_low_0"
        )
    return accelerate.infer_auto_device_map(model, max_memory=max_memory, no_split_module_classes=unsplittable)
