"""Find out how a model's weights are stored: quantised, offloaded, or on several devices.

An offloaded weight is one that accelerate keeps on the disk or the CPU. The module holds an empty placeholder on the
`meta` device, and accelerate's hook, `module._hf_hook`, loads the real weight each time that the module is called.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn


def is_quantised(weight: Tensor) -> bool:
    """Return whether a weight is in a quantised format, and not a plain tensor of floats of at least 16 bits."""
    return type(weight) not in (Tensor, nn.Parameter) or not weight.is_floating_point() or weight.element_size() < 2


def quantisation(model: nn.Module) -> str | None:
    """Return the name of the model's quantisation method, or None if it is not quantised.

    If the config names no method, the name is that of the class of the first quantised weight or layer.
    """
    class_name = _first_quantised_class(model)
    if class_name is None:
        return None
    config = getattr(model, "config", None)
    method = getattr(getattr(config, "quantization_config", None), "quant_method", None)
    if not method:
        return class_name
    return str(getattr(method, "value", method))  # It is an enum or a string.


def _first_quantised_class(model: nn.Module) -> str | None:
    for weight in model.parameters():
        if weight.ndim > 1 and is_quantised(weight):
            return type(weight).__name__
    for module in model.modules():
        # The quantised layers of torch, GPTQ and AWQ do not hold their weights as parameters.
        if "_packed_params" in module._modules or "qweight" in module._buffers:
            return type(module).__name__
    return None


def is_offloaded(model: nn.Module) -> bool:
    """Return whether any of the model's weights is a placeholder on the `meta` device."""
    return any(weight.is_meta for weight in model.parameters())


def is_spread(model: nn.Module) -> bool:
    """Return whether the model is offloaded, or lies on more than one device."""
    return is_offloaded(model) or len({weight.device for weight in model.parameters()}) > 1


def device_of(modules: Iterable[Any], otherwise: torch.device) -> torch.device:
    """Return the device of the first weight in these modules, or `otherwise` if they have no weights.

    An offloaded weight counts as being on the device to which accelerate loads it.
    """
    for module in modules:
        for weight in module._parameters.values():
            if weight is None:
                continue
            if not weight.is_meta:
                return weight.device
            execution_device = getattr(vars(module).get("_hf_hook"), "execution_device", None)
            if execution_device is not None:
                return torch.device(execution_device)
    return otherwise


def iterate_weights(model: nn.Module) -> Iterator[Tensor]:
    """Yield the model's weights in the order of `model.parameters()`, loading offloaded ones a module at a time."""
    seen_ids: set[int] = set()  # A tied weight belongs to two modules.
    for module in model.modules():
        names = [name for name, weight in module.named_parameters(recurse=False) if id(weight) not in seen_ids]
        seen_ids |= {id(weight) for weight in module.parameters(recurse=False) if not weight.is_meta}
        if names:
            with align_module_device(module):
                weights = [module.get_parameter(name).data for name in names]
            yield from weights


def offloaded_linear_attention_forwards(bridge: Any) -> Iterator[tuple[dict[str, Any], Callable[..., Any]]]:
    """Yield `(vars(component), forward)` for each offloaded linear attention, whose `forward` must be replaced.

    `bridge` is a `TransformerBridge`, and a component is its wrapper of one transformers module. The component for
    linear attention reads the module's weights without calling it, so accelerate never loads them. The `forward` that
    is yielded calls the module. Store it under "forward" in the dict that comes with it.
    """
    for block in bridge._modules.get("blocks", ()):
        linear_attention = block._modules.get("linear_attn")
        if linear_attention is None or "forward" in vars(linear_attention):
            continue
        if is_offloaded(linear_attention):
            yield vars(linear_attention), linear_attention.original_component.__call__
