"""From a name, a folder or a transformers model to a bridge that is known to be whole.

transformers does the reading, because the bridge's own loader hides missing weights, invents a
tokenizer for a folder that has none, and ignores a folder's revision.
"""

from __future__ import annotations

import copy
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module, detect_tokenizer_bos_eos
from transformers.models.auto import modeling_auto

from circuits import modes
from circuits.errors import CircuitsError, CircuitsWarning, one_line, require, require_choice
from circuits.store import files, hub, manifest, storage

ModelLike: TypeAlias = str | os.PathLike[str] | torch.nn.Module

DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHORT_DTYPES = {"fp32": "float32", "fp64": "float64", "bf16": "bfloat16", "fp16": "float16"}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class Origin:
    """Which version of a named model this is. The bridge keeps only the name."""

    revision: str | None = None
    commit: str | None = None


_ONE_AT_A_TIME = threading.RLock()  # Loading changes transformers' logging, and torch's random state.
_origins: WeakKeyDictionary[TransformerBridge, Origin] = WeakKeyDictionary()


def origin(bridge: TransformerBridge) -> Origin:
    return _origins.get(bridge, Origin())


def load(
    model: ModelLike,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    share_weights: bool = False,
) -> TransformerBridge:
    """With `share_weights`, the bridge around a transformers model reads the caller's own memory."""
    if isinstance(model, str | os.PathLike):
        return _read(os.path.expanduser(model), revision, choose_device(device), choose_dtype(dtype))
    require(revision is None, "a revision goes with a model's name, not with a model that is already loaded")
    if isinstance(model, TransformerBridge):
        weight = next(model.parameters())
        require(
            (device is None or choose_device(device).type == weight.device.type)
            and (dtype is None or choose_dtype(dtype) == weight.dtype),
            f"this bridge is {weight.dtype} on {weight.device}: move it with its own .to()",
        )
        return model
    require(
        isinstance(model, transformers.PreTrainedModel),
        f"a model is a hub name, a folder, a transformers model or a TransformerBridge, not a {type(model).__name__}",
    )
    return _adopt(model, device, choose_dtype(dtype), share_weights)


def choose_dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    name = str(dtype or "float32").lower().removeprefix("torch.")
    name = _SHORT_DTYPES.get(name, name)
    require_choice("dtype", name, DTYPES)
    return DTYPES[name]


def choose_device(device: str | torch.device | None) -> torch.device:
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(str(device).lower())
    except RuntimeError as error:
        raise CircuitsError(f"device must be cpu, cuda, cuda:N or mps, not {device!r}") from error
    if chosen.type == "mps":
        warnings.warn(
            "MPS has given wrong results with TransformerLens: check them on the CPU", CircuitsWarning, stacklevel=2
        )
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    require((chosen.index or 0) < present.get(chosen.type, 0), f"the device {device} is not available on this machine")
    return chosen


def place(bridge: TransformerBridge, device: torch.device, dtype: torch.dtype) -> TransformerBridge:
    return bridge.to(device, print_details=False).to(dtype, print_details=False)


def _read(name: str, revision: str | None, device: torch.device, dtype: torch.dtype) -> TransformerBridge:
    if manifest.is_saved(name):
        bridge = place(storage.restore(manifest.locate(name, revision), name), device, dtype)
        _origins[bridge] = Origin(revision)
        return bridge

    require(name != "toy" or Path(name).is_dir(), 'the toy is built, not read: pass circuits.load("toy")')
    config_file = hub.config_file(name, revision)
    files.read_json(config_file)
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(config_file.parent, trust_remote_code=False)
        require_decoder(name, config)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            revision=revision,
            dtype=dtype,
            attn_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            trust_remote_code=False,
        )
        lost = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
        require(not lost, f"{name} lacks {len(lost)} of the weights that its config describes: {', '.join(lost[:3])}")
        commit = None if Path(name).is_dir() else config_file.parent.name
        return _bridge(model.to(device), _tokenizer(name, revision), name, revision, commit)


def _adopt(model: Any, device: str | torch.device | None, dtype: torch.dtype, share: bool) -> TransformerBridge:
    """Bridging rewires a model in place, so it is done to a copy."""
    name = model.name_or_path or type(model).__name__
    require_decoder(name, model.config)
    require(model.get_output_embeddings() is not None, f"{name} has no output head: load it with AutoModelForCausalLM")
    shared = {id(p): torch.nn.Parameter(modes.alias(p), p.requires_grad) for p in model.parameters()} if share else {}
    twin = copy.deepcopy(model, shared).to(model.device if device is None else choose_device(device))
    with _loading(name):
        twin.set_attn_implementation("eager")
        try:
            tokenizer = _tokenizer(model.name_or_path, None) if model.name_or_path else None
        except (OSError, ValueError):
            tokenizer = None  # The model was given, not its old address: it works in token ids.
        return _bridge(twin, tokenizer, name, None, None, dtype)


def _bridge(
    model: Any, tokenizer: Any, name: str, revision: str | None, commit: str | None, dtype: torch.dtype | None = None
) -> TransformerBridge:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        config, sample = copy.deepcopy(model.config), torch.arange(4, device=model.device)[None]
        own = model.eval()(sample, use_cache=False).logits
        bridge = build_bridge_from_module(model, type(model).__name__, hf_config=config, dtype=dtype, model_name=name)
        _require_same(own, bridge(sample, use_cache=False), name)
    if tokenizer is not None:
        # Attached afterwards: the builder would fetch it again from another revision, and invent a BOS for it.
        bridge.tokenizer = tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        bridge.cfg.tokenizer_prepends_bos, bridge.cfg.tokenizer_appends_eos = detect_tokenizer_bos_eos(tokenizer)
        bridge.cfg.default_prepend_bos &= tokenizer.bos_token is not None
    _origins[bridge] = Origin(revision, commit)
    return bridge


def _require_same(own: torch.Tensor, bridged: torch.Tensor, name: str) -> None:
    """The bridge recomputes attention, and ignores some settings of some families."""
    if min(own.element_size(), bridged.element_size()) >= 4:  # In 16 bits, rounding alone could differ this much.
        error = float((own - bridged).norm() / own.norm())
        require(not error > 1e-3, f"TransformerLens does not reproduce {name}: its logits differ by {error:.1%}")


def _tokenizer(name: str, revision: str | None) -> Any:
    if Path(name).is_dir() and not any((Path(name) / file).exists() for file in _TOKENIZER_FILES):
        return None
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    # Without its files, transformers makes up a tokenizer of nothing but special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def require_decoder(name: str, config: Any) -> None:
    kind, need = config.model_type, "induction circuits are studied in decoder-only language models"
    require(not config.is_encoder_decoder, f"{name} is an encoder-decoder ({kind}); {need}")
    require(kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, f"{name} is an encoder ({kind}); {need}")
    require(kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, f"{name} is no language model ({kind}); {need}")
    heads = getattr(config.get_text_config(), "num_attention_heads", None)
    require(heads, f"{name} has no attention heads ({kind})")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Files can be broken in more ways than the libraries have exception types; each becomes one line."""
    with _ONE_AT_A_TIME:
        log = transformers.logging
        verbosity = log.get_verbosity()
        log.set_verbosity_error()
        previous = log.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
        try:
            yield
        except CircuitsError:
            raise
        except Exception as error:
            raise CircuitsError(f"cannot load {name}: {one_line(error)}") from error
        finally:
            log.set_verbosity(verbosity)
            log.set_tqdm_hook(previous)
