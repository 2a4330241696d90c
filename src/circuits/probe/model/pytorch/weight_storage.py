"""How a model's weights are kept: quantised, offloaded, or on several devices."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn


def is_packed(weight: Tensor) -> bool:
    """Not a plain array of floats."""
    return type(weight) not in (Tensor, nn.Parameter) or not weight.is_floating_point() or weight.element_size() < 2


def quantisation(model: nn.Module) -> str | None:
    """The method's name, where the model tells it."""
    kept = (weight for weight in model.parameters() if weight.ndim > 1 and is_packed(weight))
    packed = next((type(weight).__name__ for weight in kept), None)
    packed = packed or next((type(module).__name__ for module in model.modules() if _packs_its_weights(module)), None)
    method = getattr(getattr(getattr(model, "config", None), "quantization_config", None), "quant_method", None)
    return packed and str(getattr(method, "value", method or packed))


def _packs_its_weights(module: nn.Module) -> bool:
    """Torch's own quantised layers, GPTQ's and AWQ's have no parameter for them."""
    return "_packed_params" in module._modules or "qweight" in module._buffers


def is_offloaded(model: nn.Module) -> bool:
    return any(weight.is_meta for weight in model.parameters())


def device_of(modules: Iterable[Any], otherwise: torch.device) -> torch.device:
    """Where the first of these modules that has weights computes."""
    for module in modules:
        for weight in module._parameters.values():
            hook = vars(module).get("_hf_hook")
            if (
                weight is not None
                and (place := getattr(hook, "execution_device", None) if weight.is_meta else weight.device) is not None
            ):
                return torch.device(place)
    return otherwise


def is_spread(model: nn.Module) -> bool:
    return is_offloaded(model) or len({weight.device for weight in model.parameters()}) > 1


def each_weight(model: nn.Module) -> Iterator[Tensor]:
    """In the order of `parameters`. Offloaded ones are read one module at a time."""
    seen: set[int] = set()
    for module in model.modules():
        names = [name for name, weight in module.named_parameters(recurse=False) if id(weight) not in seen]
        seen |= {id(weight) for weight in module.parameters(recurse=False) if not weight.is_meta}
        with align_module_device(module) if names else nullcontext():
            weights = [module.get_parameter(name).data for name in names]
        yield from weights


def delegations(bridge: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """The bridge's own linear attention reads its weights past accelerate. Where they are offloaded, the model's
    code must stand in for it: the component's `vars`, and the `forward` to put there."""
    for block in bridge._modules.get("blocks", ()):
        mixer = block._modules.get("linear_attn")
        if mixer is not None and "forward" not in vars(mixer) and is_offloaded(mixer):
            yield vars(mixer), mixer.original_component.__call__
