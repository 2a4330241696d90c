"""Load LoRA and other adapters of the peft library, and merge them into a model's weights.

In this file an "adapter" is always peft's: a small set of fine-tuned weights, applied to a base model. Loading and
merging change the model in place, so they are for a private copy, never for the user's own model.

A "tower" is the vision or audio encoder that a multimodal model has as well as its text model. peft is optional, and is
imported only when there is an adapter.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from circuits.errors import CircuitsError, require
from circuits.store.hub import Source

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# How peft names the weights of an adapter that was trained on a text model without a tower.
_TEXT_MODEL_KEY = re.compile(r"base_model\.model\.(lm_head|model\.(layers|embed_tokens|norm))\.")


# Loading


def attach(model: Any, adapter: Source) -> nn.Module:
    """Return the model as a `PeftModel` with the adapter from this folder or repository.

    An adapter is refused if it lacks weights for the text model, or has weights that the model has no place for.
    """
    saved_weights = _read_weights(adapter)
    import peft

    _resize_vocabulary(model, saved_weights)
    config = peft.PeftConfig.from_pretrained(str(adapter.folder))
    config.inference_mode = True
    peft_model = peft.PeftModel(model, config)
    report = peft_model.load_adapter(str(adapter.folder), adapter_name="default", torch_device="cpu")

    # An adapter may name modules that a tower has too. No text goes through those, so their weights may be missing.
    tower_keys = _tower_weight_names(model, peft_model)
    missing = [key for key in report.missing_keys if key not in tower_keys]
    # peft saves an embedding, or a weight tied to it, under two names. The spare name is unexpected but harmless, and
    # is recognised by the model having an equal weight.
    unplaced = [
        key
        for key in report.unexpected_keys
        if key not in saved_weights or not _has_equal_weight(peft_model, saved_weights[key])
    ]
    for keys, problem in ((missing, "lacks"), (unplaced, "has no place for")):
        require(not keys, f"the adapter {adapter.name} {problem} {len(keys)} of its weights: {', '.join(keys[:2])}")
    return peft_model


def is_for_text_model(adapter: Source) -> bool:
    """Return whether the adapter was trained on a text model alone, and not on a model with a tower."""
    return all(_TEXT_MODEL_KEY.match(key) for key in _read_weights(adapter))


def _read_weights(adapter: Source) -> dict[str, Tensor]:
    """Return the adapter's tensors by name, downloading them if need be."""
    try:
        from peft.utils import load_peft_weights
    except ImportError as error:
        raise CircuitsError(f"{adapter.name} is an adapter: install this package with its extra [peft]") from error
    adapter.require_one_of(WEIGHT_FILES)
    for file in WEIGHT_FILES:
        if adapter.fetch(file):
            break
    return load_peft_weights(str(adapter.folder), "cpu")


def _resize_vocabulary(model: Any, saved_weights: dict[str, Tensor]) -> None:
    """Resize the model's vocabulary to that of the embedding among the adapter's weights, if there is one."""
    embedding = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is embedding)
    name = path.rpartition(".")[2]
    embedding_key = re.compile(rf"\.{name}(\.token_adapter)?(\.base_layer)?\.weight$")
    saved_sizes = [len(weight) for key, weight in saved_weights.items() if embedding_key.search(key)]
    if saved_sizes and saved_sizes[0] != len(embedding.weight):
        with torch.random.fork_rng(devices=[]):  # New rows are drawn at random, which must not move the user's seed.
            model.resize_token_embeddings(saved_sizes[0], mean_resizing=False)


def _tower_weight_names(model: Any, peft_model: nn.Module) -> set[str]:
    """Return the names in `peft_model` of the weights outside the text model. A model without a tower has none."""
    if model.config.get_text_config() is model.config:  # Only a multimodal model has a separate text config.
        return set()
    text_weights = [*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()]
    text_weight_ids = {id(weight) for weight in text_weights}
    return {name for name, weight in peft_model.named_parameters() if id(weight) not in text_weight_ids}


def _has_equal_weight(model: nn.Module, tensor: Tensor) -> bool:
    return any(weight.shape == tensor.shape and torch.equal(weight, tensor.to(weight)) for weight in model.parameters())


# Inspecting


def unwrap_peft_model(model: nn.Module) -> nn.Module:
    """Return the transformers model inside a `PeftModel`, with the adapter's layers still in it.

    Any other model is returned as it is. An adapter that cannot be merged, such as prompt tuning, is refused.
    """
    if "peft" not in sys.modules or not isinstance(model, sys.modules["peft"].PeftModel):
        return model
    config = model.active_peft_config
    require(
        not config.is_prompt_learning and not getattr(config, "alora_invocation_tokens", None),
        "this adapter changes the prompt, or acts only on parts of it: it has no merged form to study",
    )
    return model.get_base_model()


def active_names(model: nn.Module) -> tuple[str, ...]:
    """Return the names of the adapters that take part in a forward pass."""
    names: list[str] = []
    for _, layer in _peft_layers(model):
        if layer.disable_adapters:
            continue
        if getattr(layer, "merged_adapters", None):  # A layer with a merged adapter runs no unmerged one.
            names += layer.merged_adapters
        else:
            names += layer.active_adapters
    return tuple(dict.fromkeys(names))


def modules_changed_by_merging(model: nn.Module) -> list[nn.Module]:
    """Return peft's layers and all modules inside them, which `merge` removes or changes."""
    return [module for _, layer in _peft_layers(model) for module in layer.modules()]


def unmerged_layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Return peft's layers inside these modules that are enabled but not merged, and so act only if they are called."""
    layers = [layer for module in modules for _, layer in _peft_layers(module)]
    return [layer for layer in layers if not layer.disable_adapters and not getattr(layer, "merged", False)]


def _peft_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the outermost modules that peft has put into this one, each with its dotted name."""
    if "peft" not in sys.modules:  # Then there can be none.
        return
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    outer_prefixes: tuple[str, ...] = ()
    for name, module in model.named_modules(remove_duplicate=False):  # A module comes before those inside it.
        if isinstance(module, (BaseTunerLayer, AuxiliaryTrainingWrapper)) and not name.startswith(outer_prefixes):
            outer_prefixes = (f"{name}.",)
            yield name, module


# Merging


def merge(model: nn.Module) -> None:
    """Replace each of peft's layers, in place, by a plain layer with the same outputs."""
    for name, layer in list(_peft_layers(model)):
        if hasattr(layer, "get_base_layer"):
            plain_layer = _merge_into_base_layer(layer)
        # Otherwise it wraps a module that was trained as a whole, as with peft's `modules_to_save`.
        elif layer.disable_adapters or not layer.active_adapters:
            plain_layer = layer.original_module
        else:
            plain_layer = layer.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
        model.set_submodule(name, plain_layer)


def _merge_into_base_layer(peft_layer: Any) -> nn.Module:
    """Return the plain layer inside one of peft's, with the enabled adapters added to its weights."""
    base_layer = peft_layer.get_base_layer()
    # Merging writes in place, and a weight may share its memory with the user's model, or be tied to another.
    for name, weight in list(base_layer.named_parameters(recurse=False)):
        setattr(base_layer, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
    adapter_has_bias = any(getattr(peft_layer, "lora_bias", {}).values())
    if adapter_has_bias and base_layer.bias is None:
        base_layer.bias = nn.Parameter(base_layer.weight.new_zeros(peft_layer.out_features))

    layer = peft_layer
    while hasattr(layer, "get_base_layer"):  # peft nests one wrapper for each parameter in `target_parameters`.
        if layer.disable_adapters and layer.merged:
            layer.unmerge()
        elif not layer.disable_adapters and not layer.merged:
            layer.merge(adapter_names=list(layer.active_adapters))
        layer = layer.base_layer
    return layer
