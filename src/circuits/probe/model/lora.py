"""Adapters of peft, merged into the weights of a model that is ours to change."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from circuits.errors import CircuitsError, require
from circuits.store.hub import Source

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def attached(model: nn.Module, adapter: Source) -> nn.Module:
    try:
        import peft
    except ImportError as error:
        raise CircuitsError(f"{adapter.name} is an adapter: install this package with its extra [peft]") from error
    require(any(map(adapter.fetch, _WEIGHTS)), f"the adapter {adapter.name} has no {_WEIGHTS[0]}")
    folder = str(adapter.file.parent)
    config = peft.PeftConfig.from_pretrained(folder)
    config.inference_mode = True
    adapted = peft.PeftModel(model, config)
    report = adapted.load_adapter(folder, "default", torch_device="cpu")
    for keys, how in ((report.missing_keys, "lacks"), (report.unexpected_keys, "has no place for")):
        require(not keys, f"the adapter {adapter.name} {how} {len(keys)} of its weights: {', '.join(keys[:2])}")
    return adapted


def inner(model: nn.Module) -> nn.Module:
    """The transformers model inside a `PeftModel`; any other model itself."""
    if "peft" not in sys.modules or not isinstance(model, sys.modules["peft"].PeftModel):
        return model
    config = model.active_peft_config
    require(
        not config.is_prompt_learning and not getattr(config, "alora_invocation_tokens", None),
        "this adapter changes the prompt, or acts only on parts of it: it has no merged form to study",
    )
    return model.get_base_model()


def active(model: nn.Module) -> tuple[str, ...]:
    """The names of the adapters that take part in a run."""
    layers = (layer for _, layer in _layers(model) if not layer.disable_adapters)
    return tuple(dict.fromkeys(name for layer in layers for name in layer.active_adapters))


def unmerged(module: nn.Module | None) -> list[nn.Module]:
    """The active adapters inside a module that act only when they are called."""
    found = (layer for _, layer in _layers(module)) if module else ()
    return [layer for layer in found if not layer.disable_adapters and not getattr(layer, "merged", False)]


def merge(model: nn.Module) -> None:
    for name, layer in list(_layers(model)):
        if hasattr(layer, "get_base_layer"):
            base = layer.get_base_layer()
            for key, weight in list(base.named_parameters(recurse=False)):  # It may be the caller's memory, or tied.
                setattr(base, key, nn.Parameter(weight.detach().clone(), weight.requires_grad))
            if layer.disable_adapters and layer.merged:
                layer.unmerge()
            while layer is not base and not layer.disable_adapters:  # Adapters of bare parameters are nested.
                layer.merge(adapter_names=[one for one in layer.active_adapters if one not in layer.merged_adapters])
                layer = layer.base_layer
        elif layer.disable_adapters or not layer.active_adapters:
            base = layer.original_module
        else:
            base = layer.unload_and_optionally_merge_module(True, True, None)
        model.set_submodule(name, base)


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost modules that peft has put in. Without peft imported, there can be none."""
    if "peft" in sys.modules:
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        for name, child in module.named_children():
            if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
                yield prefix + name, child
            else:
                yield from _layers(child, f"{prefix}{name}.")
