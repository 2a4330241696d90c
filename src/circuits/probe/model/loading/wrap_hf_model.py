"""A bridge for the caller's own transformers model. Bridging rewires a model in place, so it is done to a twin."""

import copy
import threading
import warnings
from typing import Any
from weakref import WeakKeyDictionary

import accelerate
import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.utilities.multi_gpu import maybe_cast_floating_buffers

from circuits import memory, torch_modes
from circuits.errors import CircuitsWarning, require
from circuits.probe.model.bridge import persistent_hooks
from circuits.probe.model.bridge.decoder_only import require_decoder
from circuits.probe.model.bridge.origin import Origin
from circuits.probe.model.loading import build_bridge, find_tokenizer
from circuits.probe.model.pytorch import lora, user_hooks, weight_storage

_kept: WeakKeyDictionary[nn.Module, tuple[int, TransformerBridge]] = WeakKeyDictionary()
_ONE_AT_A_TIME = threading.Lock()
_NUMBERS_AT_ONCE = 2**20


def unwrapped(model: Any) -> Any:
    """The transformers model inside torch.compile, data parallelism or peft."""
    while not isinstance(model, transformers.PreTrainedModel):
        inside = getattr(model, "_modules", {})
        given, model = model, next((inside[key] for key in ("_orig_mod", "module") if key in inside), lora.inner(model))
        require(
            model is not given,
            "a model is a hub name, a folder, a transformers model or a TransformerBridge, not a "
            f"{type(model).__name__}",
        )
        wrappers = set(given.modules()) - set(model.modules())
        require(
            not any(map(user_hooks.hooks_on, wrappers)),
            f"your hook on the {type(given).__name__} would take no part: hook the model inside it",
        )
    return model


def cached_bridge(model: Any) -> TransformerBridge:
    """One twin for all calls, until the model changes. It reads the caller's own memory where it can."""
    with _ONE_AT_A_TIME:
        state = _state(model)
        if model not in _kept or _kept[model][0] != state:
            _kept.pop(model, None)
            bridge = wrap(model, None, None, None, share=True)
            if model.dtype.itemsize < bridge.cfg.dtype.itemsize:
                precision = str(model.dtype).removeprefix("torch.")
                warnings.warn(
                    f"this {precision} model is studied in a float32 copy, which is kept for later calls; "
                    f'circuits.load(model, dtype="{precision}") keeps its own precision',
                    CircuitsWarning,
                    stacklevel=2,
                )
            _kept[model] = state, bridge
        return _kept[model][1]


def wrap(
    model: Any,
    device: torch.device | None,
    dtype: torch.dtype | None,
    device_map: str | dict[str, Any] | None,
    tokenizer: Any = None,
    share: bool = False,
) -> TransformerBridge:
    """In float32 unless asked otherwise. A model that is quantised, offloaded or on several devices stays as it is."""
    name = model.name_or_path or type(model).__name__
    require_decoder(name, model.config)
    require(model.get_output_embeddings() is not None, f"{name} has no output head: load it with AutoModelForCausalLM")
    dispatched = any("_hf_hook" in vars(module) for module in model.modules())
    require(dispatched or not weight_storage.is_offloaded(model), f"{name} has no weights: it is on the meta device")
    if fixed := bool(weight_storage.quantisation(model) or weight_storage.is_spread(model)):
        require(
            device is None and device_map is None and dtype in (None, model.dtype),
            f"{name} is quantised or spread over devices, so it stays where and as it is: to change that, load it "
            "by name",
        )
    dtype = model.dtype if fixed else dtype or torch.float32
    with build_bridge.reporting_load_errors(name):
        twin = _twin(model, device, dtype, share=share or fixed or device_map is not None)
        if not fixed:
            accelerate.hooks.remove_hook_from_module(twin, recurse=True)
            nn.Module.to(twin, device or model.device)
        if dtype != model.dtype:
            maybe_cast_floating_buffers(twin, dtype)
        persistent_hooks.unhook(twin)
        found = (
            find_tokenizer.of_loaded_model(model.name_or_path) if tokenizer is None else find_tokenizer.Found(tokenizer)
        )
        origin, attention = Origin(no_tokenizer=found.reason), model.config._attn_implementation
        bridge = build_bridge.build_bridge(twin, found.tokenizer, name, origin, device_map, attention)
    for ablation in persistent_hooks.active_on(model.modules()):
        ablation.hook_bridge(bridge)
    return bridge


def _twin(model: Any, device: torch.device | None, dtype: torch.dtype, share: bool) -> Any:
    """Each weight goes straight to its place and precision, and is never held in a third form on the way."""
    weights = [weight for weight in model.parameters() if not weight_storage.is_packed(weight)]
    converts, place = dtype != model.dtype, device or model.device
    if converts or not share or place != model.device:
        need = sum(weight.numel() for weight in weights) * dtype.itemsize
        memory.require_room(need, f"a copy of this model in {str(dtype).removeprefix('torch.')}", place)
    ready: dict[int, Any] = {}
    for weight in weights:
        own = torch_modes.alias(weight).to(device, dtype if converts else None, copy=not share)
        ready[id(weight)] = nn.Parameter(own, weight.requires_grad)
    for module in model.modules():
        # The caller's hooks stay theirs, with whatever state they keep. A tensor in a graph cannot be copied.
        ready |= {id(hook): hook for hook in user_hooks.hooks_on(module)}
        kept = tree_leaves([value for key, value in vars(module).items() if key != "_modules"])
        ready |= {id(one): one.detach() for one in kept if isinstance(one, Tensor) and not one.is_leaf}
        hook = vars(module).get("_hf_hook")
        for part in getattr(hook, "hooks", [hook]):
            if (offloaded := getattr(part, "weights_map", None)) is not None:
                ready[id(offloaded)] = offloaded
    twin = copy.deepcopy(model, ready)
    # accelerate replaces `to` and `cuda` by functions that are bound to the caller's model, also in a copy.
    for key in [key for key in vars(twin) if callable(getattr(nn.Module, key, None)) and key != "forward"]:
        del vars(twin)[key]
    return twin


def _state(model: nn.Module) -> int:
    """Changes with anything that a run could depend on: modules, their hooks and settings, the config, the weights."""
    parts: list[object] = [repr(model.config.to_dict())]  # type: ignore[union-attr, operator]
    for module in model.modules():
        own = vars(module)
        parts += [id(module), id(own.get("forward")), *module._forward_hooks, *module._forward_pre_hooks]
        parts += [(key, repr(value)) for key, value in own.items() if key != "training" and _is_setting(value)]
    for tensor in (*model.parameters(), *model.buffers()):
        plain = not tensor.is_meta and type(tensor) in (Tensor, nn.Parameter) and tensor.numel()
        parts += [tensor.shape, tensor.dtype, *([tensor.data_ptr(), _digest(tensor)] if plain else [])]
    return hash(tuple(parts))


def _is_setting(value: object) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(isinstance(item, str | int | float) for item in items)


def _digest(tensor: Tensor) -> bytes:
    """Each row's product with one random vector. Torch's version counter misses writes through `.data`."""
    rows = tensor.detach().reshape(len(tensor) if tensor.ndim > 1 else 1, -1)
    mixer = torch.randn(rows.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.float32).to(rows.device)
    parts = rows.split(max(1, _NUMBERS_AT_ONCE // len(mixer)))
    return (
        torch.cat([(part.real if part.is_complex() else part).float() @ mixer for part in parts])
        .cpu()
        .numpy()
        .tobytes()
    )
