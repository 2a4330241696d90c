"""Adapters of peft, merged into the weights of a model that is ours to change."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from circuits.errors import CircuitsError, require
from circuits.store.hub import Source

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TEXT_MODEL_KEY = re.compile(r"base_model\.model\.(lm_head|model\.(layers|embed_tokens|norm))\.")


def attached(model: Any, adapter: Source) -> nn.Module:
    """The model as a `PeftModel` with this adapter. One whose weights do not fit its text model is refused."""
    tensors = _tensors(adapter)
    import peft

    _add_tokens(model, tensors)
    config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    config.inference_mode = True
    adapted = peft.PeftModel(model, config)
    report = adapted.load_adapter(str(adapter.folder), "default", torch_device="cpu")
    # An adapter may name modules that a tower has too. No text goes through those.
    text_modules = (model.get_decoder(), model.get_output_embeddings())
    text_weights = {id(weight) for module in text_modules for weight in module.parameters()}
    towers = {name for name, weight in adapted.named_parameters() if id(weight) not in text_weights}
    has_tower = model.config.get_text_config() is not model.config
    missing = [key for key in report.missing_keys if not (has_tower and key in towers)]
    # peft saves an embedding, or what is tied to it, under a second name too.
    unplaced = [key for key in report.unexpected_keys if key not in tensors or not _holds(adapted, tensors[key])]
    for keys, how in ((missing, "lacks"), (unplaced, "has no place for")):
        require(not keys, f"the adapter {adapter.name} {how} {len(keys)} of its weights: {', '.join(keys[:2])}")
    return adapted


def is_for_text_model(adapter: Source) -> bool:
    """Whether it was trained on a text model alone, and not on one inside a model with a tower."""
    return all(_TEXT_MODEL_KEY.match(key) for key in _tensors(adapter))


def _holds(model: nn.Module, tensor: Tensor) -> bool:
    return any(weight.shape == tensor.shape and torch.equal(weight, tensor.to(weight)) for weight in model.parameters())


def _tensors(adapter: Source) -> dict[str, Tensor]:
    try:
        from peft.utils import load_peft_weights
    except ImportError as error:
        raise CircuitsError(f"{adapter.name} is an adapter: install this package with its extra [peft]") from error
    adapter.require_one_of(WEIGHTS)
    any(map(adapter.fetch, WEIGHTS))
    return load_peft_weights(str(adapter.folder), "cpu")


def _add_tokens(model: Any, tensors: dict[str, Tensor]) -> None:
    """Resizes the vocabulary to that of the adapter's own embedding, if it has saved one."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding).rpartition(".")[2]
    is_embedding = re.compile(rf"\.{name}(\.token_adapter)?(\.base_layer)?\.weight$").search
    size = next((len(tensor) for key, tensor in tensors.items() if is_embedding(key)), len(embedding.weight))
    if size != len(embedding.weight):
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(size, mean_resizing=False)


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
    """The names of the adapters that take part in a run. A layer with a merged adapter runs no other."""
    names: list[str] = []
    for _, layer in _layers(model):
        if not layer.disable_adapters:
            names += getattr(layer, "merged_adapters", None) or layer.active_adapters
    return tuple(dict.fromkeys(names))


def inner_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that merging removes or changes."""
    return [module for _, layer in _layers(model) for module in layer.modules()]


def unmerged(module: nn.Module | None) -> list[nn.Module]:
    """The active adapters inside a module that act only when they are called."""
    found = (layer for _, layer in _layers(module)) if module else ()
    return [layer for layer in found if not layer.disable_adapters and not getattr(layer, "merged", False)]


def merge(model: nn.Module) -> None:
    """Replaces each of peft's layers by a plain one that computes the same."""
    for name, layer in list(_layers(model)):
        if hasattr(layer, "get_base_layer"):
            plain = _merged(layer)
        elif layer.disable_adapters or not layer.active_adapters:
            plain = layer.original_module
        else:
            plain = layer.unload_and_optionally_merge_module(True, True, None)
        model.set_submodule(name, plain)


def _merged(outermost: Any) -> nn.Module:
    base = outermost.get_base_layer()
    for key, weight in list(base.named_parameters(recurse=False)):  # It may be the caller's memory, or tied.
        setattr(base, key, nn.Parameter(weight.detach().clone(), weight.requires_grad))
    if any(getattr(outermost, "lora_bias", {}).values()) and base.bias is None:
        base.bias = nn.Parameter(base.weight.new_zeros(outermost.out_features))
    layer = outermost
    while hasattr(layer, "get_base_layer"):  # Adapters of bare parameters are nested.
        if layer.disable_adapters and layer.merged:
            layer.unmerge()
        elif not layer.disable_adapters and not layer.merged:
            layer.merge(adapter_names=list(layer.active_adapters))
        layer = layer.base_layer
    return layer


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
