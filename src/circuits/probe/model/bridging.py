"""From a transformers model that is ours to rewire to a bridge that is known to reproduce it."""

import copy
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module, detect_tokenizer_bos_eos
from transformers.models.auto import modeling_auto

from circuits.errors import CircuitsError, CircuitsWarning, require
from circuits.probe.model import callers, layers, lora, placing, storing
from circuits.probe.model.hooks import idle, overridden
from circuits.probe.model.precision import NARROW, in_float32
from circuits.store import hub

_ONE_AT_A_TIME = threading.RLock()  # Loading changes transformers' logging, and torch's random state.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")


@dataclass(frozen=True)
class Origin:
    """What a bridge was made from. It keeps only the name itself."""

    revision: str | None = None
    commit: str | None = None
    adapters: tuple[str, ...] = ()
    base_commit: str | None = None


origins: WeakKeyDictionary[TransformerBridge, Origin] = WeakKeyDictionary()


def bridged(
    model: Any, tokenizer: Any, name: str, origin: Origin, device_map: str | dict[str, Any] | None = None
) -> TransformerBridge:
    """Call inside `guarded`. Adapters are merged, unless the weights are quantised or already offloaded."""
    architecture = architecture_of(type(model), name)
    origin = replace(origin, adapters=origin.adapters or lora.active(model))
    with torch.random.fork_rng(devices=[]):
        model.eval().set_attn_implementation("eager")
        if model.dtype == torch.float64:  # The grouped kernels have no float64.
            model.set_experts_implementation("eager")
        watched = {module: path for path, module in model.named_modules() if callers.hooks_on(module)}
        with idle(watched) as unused:
            own = _sample_logits(model)
        if not storing.quantisation(model) and not storing.is_offloaded(model):
            lora.merge(model)
        if device_map is not None:
            placing.dispatch(model, device_map)
        config = copy.deepcopy(model.config)
        # Some adapters ask for the libraries that prepare pictures, which are never needed here.
        with patch.object(SUPPORTED_ARCHITECTURES[architecture], "required_libraries", []):
            bridge = build_bridge_from_module(model, architecture, hf_config=config, model_name=name)
        for entries, forward in storing.delegations(bridge):
            entries["forward"] = forward
        layers.describe(bridge)
        # The bridge recomputes attention, and ignores some settings of some families.
        with idle(watched) as bypassed:
            ours = _sample_logits(bridge)
    own, ours = own.cpu(), ours.cpu()
    finite = own.isfinite()
    error = float((own - ours)[finite].norm() / (own[finite] - own[finite].mean()).norm())
    if lost := ", ".join(path or "the model" for module, path in watched.items() if module in bypassed - unused):
        message = (
            f"TransformerLens bypasses {lost}, so your hook there takes no part: hook the bridge from circuits.load"
        )
        require(not error > 1e-3, message)
        warnings.warn(message, CircuitsWarning, stacklevel=2)
    require(not error > 1e-3, f"TransformerLens does not reproduce {name}: its logits differ by {error:.1%}")
    if tokenizer is not None:
        # Attached afterwards: the builder would fetch it again from another revision, and invent a BOS for it.
        bridge.tokenizer = tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        bridge.cfg.tokenizer_prepends_bos, bridge.cfg.tokenizer_appends_eos = detect_tokenizer_bos_eos(tokenizer)
        bridge.cfg.default_prepend_bos &= tokenizer.bos_token is not None
    origins[bridge] = origin
    return bridge


def _sample_logits(model: Any) -> Tensor:
    """In float32, since in 16 bits rounding would hide a real difference. Long enough to pass a small window."""
    plain = getattr(model, "original_model", model)
    config, narrow = plain.config.get_text_config(), any(weight.dtype in NARROW for weight in plain.parameters())
    length = min(12, getattr(config, "max_position_embeddings", None) or 12)
    device = storing.device_of(plain.modules(), torch.device("cpu"))
    with in_float32(plain.modules()) if narrow else nullcontext():
        output = model(torch.arange(length, device=device)[None] % config.vocab_size, use_cache=False)
    return getattr(output, "logits", output).float()


def architecture_of(kind: type, name: str) -> str:
    """The class that TransformerLens knows: the model's own, or one that it is a subclass of."""
    known = [base.__name__ for base in kind.__mro__ if base.__name__ in SUPPORTED_ARCHITECTURES]
    require(known, f"TransformerLens has no bridge for {name} ({kind.__name__})")
    return known[0]


def require_decoder(name: str, config: Any) -> None:
    kind, need = config.model_type, "induction circuits are studied in decoder-only language models"
    text = config.get_text_config()
    require(not config.is_encoder_decoder, f"{name} is an encoder-decoder ({kind}); {need}")
    require(kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, f"{name} is an encoder ({kind}); {need}")
    writes = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    foreign = kind not in transformers.CONFIG_MAPPING  # A class of the caller's own.
    require(foreign or {kind, text.model_type} & writes, f"{name} is no language model ({kind}); {need}")
    counts = ("num_attention_heads", "n_head", "n_heads", "num_query_heads")
    require(
        any(key in text.attribute_map or key in vars(text) for key in counts), f"{name} has no attention heads ({kind})"
    )


def tokenizer_of(source: hub.Source) -> Any:
    """Without its files, transformers would make one up of nothing but special tokens."""
    if not any(map(source.has, ("tokenizer_config.json", *_TOKENIZER_FILES))):
        return None
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source.name, revision=source.revision, local_files_only=source.cached_only, trust_remote_code=False
    )
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


@contextmanager
def guarded(name: str) -> Iterator[None]:
    """Files can be broken in more ways than the libraries have exception types; each becomes one line."""
    log = transformers.logging
    with _ONE_AT_A_TIME, ExitStack() as stack:
        stack.callback(log.set_verbosity, log.get_verbosity())
        log.set_verbosity_error()
        quiet = log.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
        stack.callback(log.set_tqdm_hook, quiet)
        # For a repository with only .bin weights, transformers would ask the hub to open a pull request.
        stack.enter_context(overridden(os.environ, "DISABLE_SAFETENSORS_CONVERSION", "1"))
        try:
            yield
        except CircuitsError:
            raise
        except Exception as error:
            raise CircuitsError(f"cannot load {name}: {hub.trouble(error)}") from error
