"""From a transformers model that is ours to rewire to a bridge that is known to reproduce it."""

import copy
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module, detect_tokenizer_bos_eos

from circuits import memory, torch_modes
from circuits.errors import CircuitsError, require
from circuits.probe.model.bridge import alibi, layers
from circuits.probe.model.bridge.origin import Origin, set_origin
from circuits.probe.model.loading import devices
from circuits.probe.model.pytorch import lora, user_hooks, weight_storage
from circuits.probe.model.pytorch.float32_pass import HALF_PRECISIONS, in_float32
from circuits.probe.model.pytorch.temporary_hooks import overridden, uncalled_modules
from circuits.store import hub

_ONE_AT_A_TIME = threading.RLock()  # Loading changes transformers' logging, and torch's random state.
_MOST_ERROR = 1e-3  # Of the logits' spread.


def build_bridge(
    model: Any,
    tokenizer: Any,
    name: str,
    origin: Origin,
    device_map: str | dict[str, Any] | None = None,
    chosen_attention: str | None = None,
) -> TransformerBridge:
    """Rewires a private copy of a model into a bridge, and refuses it unless it gives the model's own logits.

    Call it inside `guarded`. Adapters are merged, unless the weights are quantised or already offloaded.
    `chosen_attention` is the implementation with which the caller runs this model, if they have loaded it.
    """
    architecture = architecture_of(type(model), name)
    origin = replace(origin, adapters=origin.adapters or lora.active(model))
    with torch.random.fork_rng(devices=[]), torch_modes.full_precision_matmul():
        if model.eval().dtype == torch.float64:  # The grouped kernels have no float64.
            model.set_experts_implementation("eager")
        customised = {module: path for path, module in model.named_modules() if _is_customised(module)}
        with uncalled_modules(customised) as unused:
            expected = _default_logits(model)
        customised = {module: path for module, path in customised.items() if module not in unused}
        if not weight_storage.quantisation(model) and not weight_storage.is_offloaded(model):
            _require_no_hooks_among(lora.inner_modules(model), customised)
            lora.merge(model)
        if device_map is not None:
            devices.dispatch(model, device_map)
        bridge = _built(model, architecture, name)
        if layers.config_of(bridge).get("alibi") and alibi.is_counted_twice(bridge):
            require(
                chosen_attention != "eager",
                f"in eager attention, {name} adds ALiBi's bias twice: load it without attn_implementation",
            )
            alibi.count_once(bridge)
        _keep_hooks(bridge, customised)
        layers.describe(bridge)
        # The bridge recomputes attention, and ignores some settings of some families.
        error = _relative_error(expected, _sample_logits(bridge))
        rounding = torch_modes.matmul_error(weight_storage.device_of(model.modules(), torch.device("cpu")))
    require(
        not error > max(_MOST_ERROR, 16 * rounding),
        f"TransformerLens does not reproduce {name}: its logits differ by {error:.1%}",
    )
    bridge.cfg.default_prepend_bos = True  # Also for a tokenizer that the caller attaches later.
    if tokenizer is not None:
        set_tokenizer(bridge, tokenizer)
    set_origin(bridge, origin)
    return bridge


def set_tokenizer(bridge: TransformerBridge, tokenizer: Any) -> None:
    """Attaches a tokenizer, so that the bridge opens text with a BOS exactly when the tokenizer has one, as tasks do.

    The bridge's builder would fetch it again from another revision, and invent a BOS for it.
    """
    bridge.tokenizer = tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    bridge.cfg.tokenizer_prepends_bos, bridge.cfg.tokenizer_appends_eos = detect_tokenizer_bos_eos(tokenizer)
    bridge.cfg.default_prepend_bos = tokenizer.bos_token is not None


def _built(model: Any, architecture: str, name: str) -> TransformerBridge:
    config = copy.deepcopy(model.config)
    # Some adapters ask for the libraries that prepare pictures, which are never needed here.
    with patch.object(SUPPORTED_ARCHITECTURES[architecture], "required_libraries", []):
        bridge = build_bridge_from_module(model, architecture, hf_config=config, model_name=name)
    for entries, forward in weight_storage.delegations(bridge):
        entries["forward"] = forward
    return bridge


def _is_customised(module: nn.Module) -> bool:
    """Whether the caller has hooked the module, or has replaced its `forward`."""
    forward = getattr(module, "_old_forward", module.forward)  # accelerate wraps it, to place the weights.
    replaced = "forward" in vars(module) and getattr(forward, "__func__", None) is not type(module).forward
    return replaced or _has_foreign_forward(type(module)) or bool(user_hooks.hooks_on(module))


def _has_foreign_forward(kind: type[nn.Module]) -> bool:
    """Whether a class of transformers' has been patched with another `forward`, or subclassed with one."""
    is_theirs = any(base.__module__.startswith("transformers.models.") for base in kind.__mro__)
    written_in = getattr(kind.forward, "__globals__", {}).get("__name__", "")
    return is_theirs and not written_in.startswith(("transformers.", "torch."))


def _keep_hooks(bridge: TransformerBridge, customised: dict[nn.Module, str]) -> None:
    """Carries hooks over from modules that the bridge never calls to what stands in for them, or refuses them."""
    if not customised:
        return
    components = {module._modules.get("_original_component"): module for module in user_hooks.modules_of(bridge)}
    stand_ins = {module: components[module] for module in customised if module in components}
    with uncalled_modules([*customised, *stand_ins.values()]) as bypassed:
        _sample_logits(bridge)
    for module, stand_in in stand_ins.items():
        if module in bypassed and stand_in not in bypassed and user_hooks.hooks_on(module):
            user_hooks.carry_over(module, stand_in)
    _require_no_hooks_among(filter(_is_customised, bypassed), customised)


def _require_no_hooks_among(bypassed: Iterable[nn.Module], customised: dict[nn.Module, str]) -> None:
    lost = sorted(customised[module] or "the model" for module in bypassed if module in customised)
    require(
        not lost,
        f"TransformerLens bypasses {', '.join(lost[:3])}, so your hook or forward there would take no part: remove "
        "it, and hook the bridge from circuits.load",
    )


def _default_logits(model: Any) -> Tensor:
    """The logits under transformers' default attention. The model is left in eager attention, which has patterns."""
    _set_attention(model, model.get_correct_attn_implementation(None))
    logits = _sample_logits(model)
    _set_attention(model, "eager")
    return logits


def _set_attention(model: Any, implementation: str) -> None:
    """Layers that an adapter has replicated each hold a copy of the config."""
    model.config._attn_implementation = implementation
    text_config = model.config.get_text_config()
    for module in model.modules():
        if type(getattr(module, "config", None)) is type(text_config):
            module.config._attn_implementation = implementation


def _sample_logits(model: Any) -> Tensor:
    """In float32, since in 16 bits rounding would hide a real difference. Long enough to pass a small window."""
    plain = getattr(model, "original_model", model)
    config, narrow = (
        plain.config.get_text_config(),
        any(weight.dtype in HALF_PRECISIONS for weight in plain.parameters()),
    )
    length = min(12, getattr(config, "max_position_embeddings", None) or 12)
    device = weight_storage.device_of(plain.modules(), torch.device("cpu"))
    with in_float32(plain.modules()) if narrow else nullcontext():
        output = model(torch.arange(length, device=device)[None] % config.vocab_size, use_cache=False)
    return getattr(output, "logits", output).float().cpu()


def _relative_error(expected: Tensor, found: Tensor) -> float:
    finite = expected.isfinite()
    return float((expected - found)[finite].norm() / (expected[finite] - expected[finite].mean()).norm())


def architecture_of(kind: type, name: str) -> str:
    """The class that TransformerLens knows: the model's own, or one that it is a subclass of."""
    known = [base.__name__ for base in kind.__mro__ if base.__name__ in SUPPORTED_ARCHITECTURES]
    require(known, f"TransformerLens has no bridge for {name} ({kind.__name__})")
    return known[0]


@contextmanager
def reporting_load_errors(name: str) -> Iterator[None]:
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
            with memory.reporting_out_of_memory(f"{name} was loaded"):
                yield
        except CircuitsError:
            raise
        except Exception as error:
            raise CircuitsError(f"cannot load {name}: {hub.trouble(error)}") from error
