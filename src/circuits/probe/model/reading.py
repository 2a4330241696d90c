"""Reading a checkpoint whole, from a folder or the hub.

transformers does the reading, because the bridge's own loader hides missing weights, invents a
tokenizer for a folder that has none, and ignores a folder's revision.
"""

import re
import tempfile
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import nn
from transformer_lens.model_bridge import TransformerBridge

from circuits.errors import require
from circuits.probe.model import bridging, lora
from circuits.store import files, hub
from circuits.store.manifest import MAX_LAYERS

# Tables that older versions of transformers saved, and that the model now computes.
_RECOMPUTED = re.compile(
    r"(attn|attention)\.(bias|masked_bias|causal_mask|mask)$|inv_freq$|position_ids$|_cached$|embed_positions(\.weights)?$"
)


def read(name: str, revision: str | None, dtype: torch.dtype, device_map: str | dict[str, Any]) -> TransformerBridge:
    source = hub.locate(name, revision)
    base = source.base()
    _require_transformers_format(base)
    with bridging.guarded(name):
        config = transformers.AutoConfig.from_pretrained(base.file.parent, trust_remote_code=False)
        bridging.require_decoder(name, config)
        kind = _model_class(config)
        bridging.architecture_of(kind, name)
        spill = tempfile.TemporaryDirectory(prefix="circuits-")
        model, report = kind.from_pretrained(
            base.name,
            revision=base.revision,
            local_files_only=base.cached_only,
            dtype=dtype,
            device_map=device_map if base is source else None,  # An adapter is merged on the CPU first.
            offload_folder=spill.name,
            attn_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        vars(model)["_offload_folder"] = spill  # It is removed when the model goes.
        lost = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
        require(not lost, f"{name} lacks {len(lost)} of the weights that its config describes: {', '.join(lost[:3])}")
        unused = sorted(_that_matter(model, report["unexpected_keys"]))
        require(
            not unused,
            f"{name} holds {len(unused)} tensors that its config leaves unused, so the model would not be the one "
            f"that was saved: {', '.join(unused[:3])}",
        )
        origin, tokenizer = bridging.Origin(revision, source.commit), bridging.tokenizer_of(source)
        if base is not source:
            model = lora.inner(lora.attached(model, source))
            origin = bridging.Origin(revision, source.commit, (name,), base.commit)
            tokenizer = bridging.tokenizer_of(base) if tokenizer is None else tokenizer
        return bridging.bridged(model, tokenizer, name, origin, None if base is source else device_map)


def _require_transformers_format(source: hub.Source) -> None:
    config = files.read_json(source.file)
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
