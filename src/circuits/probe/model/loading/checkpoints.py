"""Load a transformers checkpoint, from a folder or the Hugging Face hub, as a `TransformerBridge`.

1. If the name is that of a LoRA (or other peft) adapter, follow it to its base model.
2. Refuse what cannot be studied from the config alone, before any weights are downloaded.
3. Load the base model, and refuse it if weights are missing or are left unused.
4. Apply the adapters, find the tokenizer, and build the bridge.

transformers does the loading, because TransformerLens's own loader hides missing weights, invents a tokenizer for a
folder that has none, and ignores a folder's revision. A `hub.Source` is a folder or a repository at one revision.
"""

import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformer_lens.model_bridge import TransformerBridge

from circuits import memory
from circuits.errors import CircuitsError, require
from circuits.probe.model.bridge.decoder_only import require_decoder
from circuits.probe.model.bridge.origin import Origin
from circuits.probe.model.loading import build_bridge, devices, find_tokenizer
from circuits.probe.model.loading.find_tokenizer import TokenizerLookup
from circuits.probe.model.loading.load_errors import reporting_load_errors
from circuits.probe.model.loading.stale_weights import require_one_set_of_weights
from circuits.probe.model.pytorch import lora
from circuits.store import disk, hub
from circuits.store.manifest import MAX_LAYERS

# Buffers that older versions of transformers saved, and that the model now computes.
_RECOMPUTED_BUFFER = re.compile(
    r"(attn|attention)\.(bias|masked_bias|causal_mask|mask)$|inv_freq$|position_ids$|_cached$|embed_positions(\.weights)?$"
)
# Renames the weights of the text model inside a multimodal checkpoint to those of the text model on its own.
_TEXT_MODEL_KEY_MAPPING = {
    r"^(model\.language_model|language_model\.model)\.": "model.",
    r"^language_model\.lm_head": "lm_head",
}
# What the configs of different families call their number of layers.
_LAYER_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def read(
    name: str, revision: str | None, dtype: torch.dtype, device_map: str | dict[str, Any], tokenizer: Any = None
) -> TransformerBridge:
    """Return a bridge of the model with this hub name or folder, with each of its adapters merged in once.

    `device_map` is accelerate's: a strategy such as "auto", or a dict from modules to devices, in which "" is the whole
    model. `tokenizer`, if it is given, is used in place of the model's own.
    """
    source = hub.locate(name, revision)
    with reporting_load_errors(name):
        base, adapters = source.base_and_adapters()
        config = _read_supported_config(base, name)
        _require_weight_files(base, config)

        if isinstance(device_map, dict) and getattr(config.get_text_config(), "tie_word_embeddings", False):
            tied_weights = _model_class(config)._tied_weights_keys or {}
            device_map = devices.with_tied_weights_together(device_map, tied_weights)
        if adapters:  # They are merged on the CPU, and `build_bridge` moves the model afterwards.
            model = _load_with_adapters(base, adapters, config, dtype)
            pending_device_map = device_map
        else:
            model = _load_base_model(base, _model_class(config), dtype=dtype, device_map=device_map)
            pending_device_map = None

        lookup = _first_tokenizer([*reversed(adapters), base]) if tokenizer is None else TokenizerLookup(tokenizer)
        origin = Origin(
            revision=revision,
            commit=source.commit,
            adapters=tuple(adapter.name for adapter in adapters),
            base_commit=base.commit if adapters else None,
            no_tokenizer_reason=lookup.reason,
        )
        return build_bridge.build_bridge(model, lookup.tokenizer, name, origin, device_map=pending_device_map)


def _first_tokenizer(sources: list[hub.Source]) -> TokenizerLookup:
    """Return the tokenizer of the first source that has one; failing that, the last source's reason for having none."""
    for source in dict.fromkeys(sources):  # One folder can be both an adapter and its base.
        lookup = find_tokenizer.of_source(source)
        if lookup.tokenizer is not None:
            break
    return lookup


# The config


def _read_supported_config(source: hub.Source, name: str) -> Any:
    """Return the transformers config, if it is that of a decoder-only language model that TransformerLens bridges."""
    raw_config = disk.read_json(source.folder / hub.CONFIG)
    _require_plausible_layer_count(raw_config, source.name)
    _require_transformers_format(raw_config, source.name)
    config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    require_decoder(name, config)
    build_bridge.architecture_of(_model_class(config), name)  # Raises if TransformerLens has no bridge for it.
    return config


def _require_plausible_layer_count(raw_config: dict[str, Any], name: str) -> None:
    """Refuse a config.json that claims an absurd number of layers, before transformers tries to build them."""
    for section in (raw_config, raw_config.get("text_config")):
        if isinstance(section, dict):
            counts = [section[key] for key in _LAYER_COUNT_KEYS if isinstance(section.get(key), int)]
            n_layers = max(counts, default=0)
            require(n_layers <= MAX_LAYERS, f"{name} claims {n_layers:,} layers; the limit is {MAX_LAYERS:,}")


def _require_transformers_format(raw_config: dict[str, Any], name: str) -> None:
    """Refuse a config.json that is in TransformerLens's older format, or that needs remote code."""
    is_transformer_lens_format = "model_type" not in raw_config and "d_model" in raw_config and "n_layers" in raw_config
    require(
        not is_transformer_lens_format,
        f"{name} is in TransformerLens's older format: load it in Python with "
        "TransformerBridge.boot_tl_legacy(its name on the hub), and pass that bridge",
    )
    needs_remote_code = "auto_map" in raw_config and raw_config.get("model_type") not in transformers.CONFIG_MAPPING
    require(
        not needs_remote_code,
        f"{name} needs code from its own repository, which is never run here: load it with transformers "
        "yourself, and pass that model",
    )


def _model_class(config: Any) -> Any:
    """Return the transformers class to load. A vision-language or audio model is loaded whole, for its text model."""
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    return getattr(transformers, config.architectures[0])


# The weights


def _require_weight_files(source: hub.Source, config: Any) -> None:
    """Refuse a source that has no weights, or that has two sets of which one may be stale."""
    file_names = list(hub.WEIGHTS)
    if getattr(config, "transformers_weights", None):  # A config can name a weight file of its own.
        file_names.append(config.transformers_weights)
    source.require_one_of(tuple(file_names))
    require_one_set_of_weights(source, hub.WEIGHTS)


def _load_with_adapters(base: hub.Source, adapters: list[hub.Source], config: Any, dtype: torch.dtype) -> Any:
    """Return the base model, on the CPU, with the adapters applied in order. The last is not yet merged."""
    text_config = config.get_text_config()
    options = {}
    if text_config is not config and lora.is_for_text_model(adapters[-1]):
        # The base is multimodal, but the adapter was trained on its text model alone, so only that is loaded.
        config = text_config
        options = {"config": text_config, "key_mapping": _TEXT_MODEL_KEY_MAPPING}
    model = _load_base_model(base, _model_class(config), dtype=dtype, device_map=None, **options)
    for index, adapter in enumerate(adapters):
        require_one_set_of_weights(adapter, lora.WEIGHT_FILES)
        if index > 0:
            lora.merge(model)  # Each adapter was trained on top of the one before.
        model = lora.unwrap_peft_model(lora.attach(model, adapter))
    return model


def _load_base_model(source: hub.Source, model_class: Any, **options: Any) -> Any:
    """Return the model without any adapter. `options` go to transformers' `from_pretrained`."""
    offload_folder = tempfile.TemporaryDirectory(prefix="circuits-")
    if source.has(hub.ADAPTER):
        # transformers would apply an adapter that is in the base's own folder, and `loading_info` would then describe
        # the adapter's weights and not the base's. So it is told to look for adapters in a folder that does not exist.
        options["adapter_kwargs"] = {"subfolder": "no-adapter"}
    try:
        model, loading_info = model_class.from_pretrained(
            source.name,
            revision=source.revision,
            local_files_only=source.cached_only,
            offload_folder=offload_folder.name,
            attn_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            **options,
        )
    except OSError as error:
        if not source.cached_only or memory.is_out_of_memory(error):
            raise
        raise CircuitsError(f"cannot get {source.name}: it is only partly cached, and {source.hub_failure}") from error
    # A `TemporaryDirectory` is deleted once nothing refers to it. This attribute makes it last as long as the model.
    vars(model)["_offload_folder"] = offload_folder
    _require_all_weights_loaded(model, loading_info, source.name)
    return model


def _require_all_weights_loaded(model: Any, loading_info: dict[str, Any], name: str) -> None:
    """Refuse a model with weights that are missing or misshapen, or with saved tensors in its layers left unused."""
    misshapen = [mismatch[0] for mismatch in loading_info["mismatched_keys"]]
    missing = sorted({*loading_info["missing_keys"], *misshapen})
    require(
        not missing, f"{name} lacks {len(missing)} of the weights that its config describes: {', '.join(missing[:3])}"
    )
    unused = sorted(_needed_keys(model, loading_info["unexpected_keys"]))
    require(
        not unused,
        f"{name} holds {len(unused)} tensors that its config leaves unused, so the model would not be the one "
        f"that was saved: {', '.join(unused[:3])}",
    )


def _needed_keys(model: Any, unused_keys: Iterable[str]) -> Iterator[str]:
    """Yield the names of the unused tensors that the saved model needs, such as FP8 scales or whole blocks.

    Tensors outside the model's own layers, such as those of another task's output head, are harmless.
    """
    modules = dict(model.named_modules())
    # A checkpoint may end in extra blocks for multi-token prediction, which are used only in training.
    n_training_blocks = getattr(model.config.get_text_config(), "num_nextn_predict_layers", None) or 0
    for key in unused_keys:
        if _RECOMPUTED_BUFFER.search(key):
            continue
        # A checkpoint that was saved without its output head has keys without the base model's prefix.
        spellings = (key, f"{model.base_model_prefix}.{key}")
        if any(_is_inside_layer(spelling, modules, n_training_blocks) for spelling in spellings):
            yield key


def _is_inside_layer(key: str, modules: dict[str, nn.Module], n_training_blocks: int) -> bool:
    """Return whether a tensor's dotted name leads into a list of blocks, or into a module that has weights.

    It is False for the `n_training_blocks` blocks that a checkpoint may hold after the model's last.
    """
    path = key.split(".")
    for length in range(1, len(path)):
        module = modules.get(".".join(path[:length]))
        next_name = path[length]
        if isinstance(module, nn.ModuleList):
            is_training_block = next_name.isdigit() and len(module) <= int(next_name) < len(module) + n_training_blocks
            return not is_training_block
        if module is not None and module._parameters:
            return True
    return False
