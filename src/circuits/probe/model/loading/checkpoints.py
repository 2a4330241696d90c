"""Reading a checkpoint whole, from a folder or the hub.

transformers does the reading, because the bridge's own loader hides missing weights, invents a
tokenizer for a folder that has none, and ignores a folder's revision.
"""

import re
import tempfile
from collections import ChainMap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformer_lens.model_bridge import TransformerBridge
from transformers.modeling_utils import load_state_dict

from circuits import memory
from circuits.errors import CircuitsError, require
from circuits.probe.model.bridge.decoder_only import require_decoder
from circuits.probe.model.bridge.origin import Origin
from circuits.probe.model.loading import build_bridge, devices, find_tokenizer
from circuits.probe.model.pytorch import lora
from circuits.store import disk, hub
from circuits.store.manifest import MAX_LAYERS

# Tables that older versions of transformers saved, and that the model now computes.
_RECOMPUTED = re.compile(
    r"(attn|attention)\.(bias|masked_bias|causal_mask|mask)$|inv_freq$|position_ids$|_cached$|embed_positions(\.weights)?$"
)
# Where a text model's weights lie in the checkpoint of a model that also has a tower.
_TEXT_WEIGHTS = {r"^(model\.language_model|language_model\.model)\.": "model.", r"^language_model\.lm_head": "lm_head"}


def read(
    name: str, revision: str | None, dtype: torch.dtype, device_map: str | dict[str, Any], tokenizer: Any = None
) -> TransformerBridge:
    """The model of this name or folder, with each of its adapters merged in once."""
    source = hub.locate(name, revision)
    with build_bridge.reporting_load_errors(name):
        base, adapters = source.base_and_adapters()
        _require_transformers_format(base)
        config = transformers.AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
        require_decoder(name, config)
        build_bridge.architecture_of(_model_class(config), name)
        base.require_one_of((*hub.WEIGHTS, *filter(None, [getattr(config, "transformers_weights", None)])))
        _require_one_set_of_weights(base)

        if isinstance(device_map, dict) and getattr(config.get_text_config(), "tie_word_embeddings", False):
            device_map = devices.with_tied_together(device_map, _model_class(config)._tied_weights_keys or {})
        options: dict[str, Any] = {"dtype": dtype, "device_map": None if adapters else device_map}
        if adapters and config.get_text_config() is not config and lora.is_for_text_model(adapters[-1]):
            config = config.get_text_config()
            options |= {"config": config, "key_mapping": _TEXT_WEIGHTS}
        model = _whole_model(base, _model_class(config), options)
        for index, adapter in enumerate(adapters):  # They are merged on the CPU, and the model is placed afterwards.
            _require_one_set_of_weights(adapter, lora.WEIGHTS)
            if index:
                lora.merge(model)
            model = lora.inner(lora.attached(model, adapter))

        found = find_tokenizer.Found(tokenizer)
        for place in dict.fromkeys([*reversed(adapters), base]):
            if found.tokenizer is None:
                found = find_tokenizer.of_source(place)
        origin = Origin(
            revision,
            source.commit,
            adapters=tuple(adapter.name for adapter in adapters),
            base_commit=base.commit if adapters else None,
            no_tokenizer=found.reason,
        )
        return build_bridge.build_bridge(model, found.tokenizer, name, origin, device_map if adapters else None)


def _whole_model(source: hub.Source, kind: Any, options: dict[str, Any]) -> Any:
    """The model without any adapter. One with weights that are missing, or that go unused, is refused."""
    spill = tempfile.TemporaryDirectory(prefix="circuits-")
    if source.has(hub.ADAPTER):
        # transformers would apply it, and report on its weights and not on the base's. Here it finds none.
        options = options | {"adapter_kwargs": {"subfolder": "no-adapter"}}
    try:
        model, report = kind.from_pretrained(
            source.name,
            revision=source.revision,
            local_files_only=source.cached_only,
            offload_folder=spill.name,
            attn_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    except OSError as error:
        if not source.cached_only or memory.is_out_of_memory(error):
            raise
        raise CircuitsError(f"cannot get {source.name}: it is only partly cached, and {source.hub_trouble}") from error
    vars(model)["_offload_folder"] = spill  # It is removed when the model goes.
    lost = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    require(
        not lost, f"{source.name} lacks {len(lost)} of the weights that its config describes: {', '.join(lost[:3])}"
    )
    unused = sorted(_that_matter(model, report["unexpected_keys"]))
    require(
        not unused,
        f"{source.name} holds {len(unused)} tensors that its config leaves unused, so the model would not be the one "
        f"that was saved: {', '.join(unused[:3])}",
    )
    return model


def _require_one_set_of_weights(source: hub.Source, names: Sequence[str] = hub.WEIGHTS) -> None:
    """Refuses a folder in which transformers might read an earlier save, and pass over a later one."""
    if source.commit is not None:
        return
    complete = [source.folder / file for file in names if _is_complete(source.folder / file)]
    for other in complete[1:]:
        taken = complete[0]
        # Repositories often hold the same weights in both formats, and a later save is usually the safetensors.
        converted = "safetensors" in taken.name and "safetensors" not in other.name
        if converted and (other.stat().st_mtime <= taken.stat().st_mtime or _same_weights(taken, other)):
            continue
        raise CircuitsError(
            f"{source.name} holds two sets of weights, {taken.name} and {other.name}, and one may be stale: "
            "remove the one that is not wanted"
        )


def _shards(path: Path) -> list[Path]:
    """The files that an index lists. Any other file of weights is its own only shard."""
    if path.suffix != ".json":
        return [path]
    return sorted({path.parent / name for name in disk.read_json(path)["weight_map"].values()})


def _is_complete(path: Path) -> bool:
    return path.is_file() and all(shard.is_file() for shard in _shards(path))


def _same_weights(first: Path, second: Path) -> bool:
    """Whether the tensors that both hold under one name are equal, up to the rounding of 16 bits."""
    a, b = (ChainMap(*(load_state_dict(str(shard)) for shard in _shards(path))) for path in (first, second))
    return all(
        a[key].shape == b[key].shape and torch.allclose(a[key].float(), b[key].float(), rtol=2**-7, atol=1e-6)
        for key in a.keys() & b.keys()
    )


def _require_transformers_format(source: hub.Source) -> None:
    config = disk.read_json(source.folder / hub.CONFIG)
    for own in (config, config.get("text_config")):
        layers = (
            [own.get(key) for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers")]
            if isinstance(own, dict)
            else []
        )
        most = max((count for count in layers if isinstance(count, int)), default=0)
        require(most <= MAX_LAYERS, f"{source.name} claims {most:,} layers; the limit is {MAX_LAYERS:,}")
    require(
        "model_type" in config or not {"d_model", "n_layers"} <= set(config),
        f"{source.name} is in TransformerLens's older format: load it in Python with "
        f"TransformerBridge.boot_tl_legacy(its name on the hub), and pass that bridge",
    )
    require(
        "auto_map" not in config or config.get("model_type") in transformers.CONFIG_MAPPING,
        f"{source.name} needs code from its own repository, which is never run here: load it with transformers "
        "yourself, and pass that model",
    )


def _model_class(config: Any) -> Any:
    """A vision-language or audio checkpoint is read whole, and its text model is studied."""
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    return getattr(transformers, config.architectures[0])


def _that_matter(model: Any, unexpected: Iterable[str]) -> Iterable[str]:
    """Unused tensors inside the model's own layers, such as FP8 scales or whole blocks. Other heads are harmless."""
    modules, text = dict(model.named_modules()), model.config.get_text_config()
    for key in unexpected:
        for path in (key.split("."), [model.base_model_prefix, *key.split(".")]):
            owners = [(modules.get(".".join(path[:end])), path[end]) for end in range(1, len(path))]
            # Blocks past the last that predict further tokens are used in training alone.
            spare = getattr(text, "num_nextn_predict_layers", None) or 0
            inside = [
                not (isinstance(owner, nn.ModuleList) and child.isdigit() and 0 <= int(child) - len(owner) < spare)
                for owner, child in owners
                if isinstance(owner, nn.ModuleList) or (owner is not None and owner._parameters)
            ]
            if inside and inside[0] and not _RECOMPUTED.search(key):
                yield key
                break
