"""Turn a transformers model into TransformerLens's `TransformerBridge`, and check that it computes the same logits.

TransformerLens wraps the model's modules in place, and recomputes some of them, such as attention, in its own code. It
ignores some settings of some families, and never calls the modules that it recomputes. So `build_bridge` does this:

1. Record the model's logits on a few tokens, and which of the modules that it calls the user has *customised*: given
   a hook, or another `forward`.
2. Merge any LoRA adapters into the weights, and spread the model over devices if that is asked for.
3. Let TransformerLens build the bridge.
4. Move the user's hooks off the modules that the bridge no longer calls, or refuse the model if that cannot be done.
5. Refuse the model unless the bridge gives the logits of step 1.
"""

import copy
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module, detect_tokenizer_bos_eos

from circuits import torch_modes
from circuits.errors import CircuitsError, require
from circuits.probe.model.bridge import alibi, layers
from circuits.probe.model.bridge.origin import Origin, set_origin
from circuits.probe.model.loading import devices
from circuits.probe.model.pytorch import lora, user_hooks, weight_storage
from circuits.probe.model.pytorch.float32_pass import HALF_PRECISIONS, in_float32
from circuits.probe.model.pytorch.temporary_hooks import uncalled_modules

_LOGIT_TOLERANCE = 1e-3  # The largest allowed norm(bridge's logits - model's logits) / norm(model's centred logits).
_MATMUL_MARGIN = 16  # The tolerance is at least this times the device's error in one matrix product (large in TF32).
_SAMPLE_LENGTH = 12  # Tokens on which the logits are compared: enough to pass the end of a small sliding window.


def build_bridge(
    model: Any,
    tokenizer: Any,
    name: str,
    origin: Origin,
    device_map: str | dict[str, Any] | None = None,
    user_attention: str | None = None,
) -> TransformerBridge:
    """Return a bridge that is known to reproduce the model.

    Call it inside `reporting_load_errors`, which lets one thread load at a time and words the libraries' errors.

    Args:
        model: A transformers model. It is changed in place, so it must not be the user's own. Its LoRA adapters are
            merged, unless its weights are quantised or already offloaded.
        tokenizer: The tokenizer to attach, or None.
        name: The model's name, for messages and results.
        origin: The revision, commit and LoRA adapters that results will record.
        device_map: How accelerate is to spread the model over devices. None leaves it where it is.
        user_attention: The `attn_implementation` with which the user runs this model, if they loaded it themselves.
    """
    architecture = architecture_of(type(model), name)
    if not origin.adapters:
        origin = replace(origin, adapters=lora.active_names(model))
    with torch.random.fork_rng(devices=[]), torch_modes.full_precision_matmul():
        model.eval()
        if model.dtype == torch.float64:  # The grouped kernels of mixture-of-experts layers have no float64.
            model.set_experts_implementation("eager")
        expected_logits, customised = _run_original(model)

        if not weight_storage.quantisation(model) and not weight_storage.is_offloaded(model):
            _require_not_customised(lora.modules_changed_by_merging(model), customised)
            lora.merge(model)
        if device_map is not None:
            devices.dispatch(model, device_map)

        bridge = _wrap_in_place(model, architecture, name)
        _correct_alibi(bridge, name, user_attention)
        _preserve_user_hooks(bridge, customised)
        layers.describe_layers(bridge)  # Refuses a model whose attention cannot be studied.
        _require_same_logits(bridge, expected_logits, name)

    bridge.cfg.default_prepend_bos = True  # Also for a tokenizer that the user attaches later.
    if tokenizer is not None:
        set_tokenizer(bridge, tokenizer)
    set_origin(bridge, origin)
    return bridge


def architecture_of(model_class: type, name: str) -> str:
    """Return the name of the model's class, or of its nearest base class, that TransformerLens can bridge."""
    for base in model_class.__mro__:
        if base.__name__ in SUPPORTED_ARCHITECTURES:
            return base.__name__
    raise CircuitsError(f"TransformerLens has no bridge for {name} ({model_class.__name__})")


def set_tokenizer(bridge: TransformerBridge, tokenizer: Any) -> None:
    """Attach a tokenizer, so that the bridge starts text with a BOS exactly when the tokenizer has one.

    This package's tasks follow that rule too. TransformerLens's own way of attaching a tokenizer would fetch it again,
    from another revision, and invent a BOS for it.
    """
    bridge.tokenizer = tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    bridge.cfg.tokenizer_prepends_bos, bridge.cfg.tokenizer_appends_eos = detect_tokenizer_bos_eos(tokenizer)
    bridge.cfg.default_prepend_bos = tokenizer.bos_token is not None


def _run_original(model: Any) -> tuple[Float[Tensor, "1 pos vocab"], dict[nn.Module, str]]:
    """Return the model's logits under its default attention, and the customised modules that ran, with their names.

    The model is left in eager attention, which computes the attention patterns that are hooked later.
    """
    customised = {module: name for name, module in model.named_modules() if _is_customised(module)}
    with uncalled_modules(customised) as uncalled:  # A module leaves this set when it is called.
        _set_attention(model, model.get_correct_attn_implementation(requested_attention=None))
        logits = _sample_logits(model)
        _set_attention(model, "eager")
    return logits, {module: name for module, name in customised.items() if module not in uncalled}


def _set_attention(model: Any, implementation: str) -> None:
    """Set the attention implementation in the config, and in its copies in layers from peft's `layer_replication`."""
    model.config._attn_implementation = implementation
    text_config_class = type(model.config.get_text_config())
    for module in model.modules():
        if type(getattr(module, "config", None)) is text_config_class:
            module.config._attn_implementation = implementation


def _wrap_in_place(model: Any, architecture: str, name: str) -> TransformerBridge:
    config = copy.deepcopy(model.config)
    # For some architectures TransformerLens asks for the libraries that prepare images, which are never needed here.
    with patch.object(SUPPORTED_ARCHITECTURES[architecture], "required_libraries", []):
        bridge = build_bridge_from_module(model, architecture, hf_config=config, model_name=name)
    # Linear attention with offloaded weights must run in transformers' code, where accelerate loads them.
    for attributes, forward in weight_storage.offloaded_linear_attention_forwards(bridge):
        attributes["forward"] = forward
    return bridge


def _correct_alibi(bridge: TransformerBridge, name: str, user_attention: str | None) -> None:
    """Make a bridge that adds ALiBi's position bias twice add it once, as the model's default attention does.

    If the user's own model adds it twice too, the corrected bridge would not be their model, so it is refused.
    """
    if layers.config_of(bridge).get("alibi") and alibi.is_counted_twice(bridge):
        require(
            user_attention != "eager",
            f"in eager attention, {name} adds ALiBi's bias twice: load it without attn_implementation",
        )
        alibi.count_once(bridge)


# The user's hooks and forwards


def _is_customised(module: nn.Module) -> bool:
    """Return whether the user has hooked the module, or has replaced its `forward` or its class's."""
    return _has_replaced_forward(module) or _class_has_user_forward(type(module)) or bool(user_hooks.hooks_on(module))


def _has_replaced_forward(module: nn.Module) -> bool:
    """Return whether this one module has been assigned a `forward` other than its class's."""
    if "forward" not in vars(module):
        return False
    forward = getattr(module, "_old_forward", module.forward)  # accelerate wraps `forward`, to place the weights.
    return getattr(forward, "__func__", None) is not type(module).forward


def _class_has_user_forward(module_class: type[nn.Module]) -> bool:
    """Return whether a class of transformers has been patched with another `forward`, or subclassed with one."""
    is_from_transformers = any(base.__module__.startswith("transformers.models.") for base in module_class.__mro__)
    forward_defined_in = getattr(module_class.forward, "__globals__", {}).get("__name__", "")
    return is_from_transformers and not forward_defined_in.startswith(("transformers.", "torch."))


def _preserve_user_hooks(bridge: TransformerBridge, customised: dict[nn.Module, str]) -> None:
    """Move hooks from the modules that the bridge never calls to the components that it calls in their place.

    Refuse the model if a hook or a replaced `forward` is still left on a module that is never called.
    """
    if not customised:
        return
    # A component of the bridge keeps the transformers module that it wraps as `_original_component`.
    all_wrappers = {module._modules.get("_original_component"): module for module in user_hooks.modules_of(bridge)}
    wrappers = {module: all_wrappers[module] for module in customised if module in all_wrappers}
    with uncalled_modules([*customised, *wrappers.values()]) as uncalled:
        _sample_logits(bridge)
    for module, wrapper in wrappers.items():
        if module in uncalled and wrapper not in uncalled and user_hooks.hooks_on(module):
            user_hooks.move_hooks(module, wrapper)
    still_customised = [module for module in uncalled if _is_customised(module)]
    _require_not_customised(still_customised, customised)


def _require_not_customised(bypassed: Iterable[nn.Module], customised: dict[nn.Module, str]) -> None:
    """Refuse the model if any module that the bridge will not call is among the `customised`."""
    names = [customised[module] for module in bypassed if module in customised]
    names = sorted(name or "the model" for name in names)  # The root module's name is empty.
    require(
        not names,
        f"TransformerLens bypasses {', '.join(names[:3])}, so your hook or forward there would take no part: remove "
        "it, and hook the bridge from circuits.load",
    )


# Comparing logits


def _require_same_logits(bridge: TransformerBridge, expected: Float[Tensor, "1 pos vocab"], name: str) -> None:
    """Refuse the bridge if its logits differ from the expected ones by more than rounding."""
    actual = _sample_logits(bridge)
    finite = expected.isfinite()  # A banned token's logit is minus infinity.
    spread = (expected[finite] - expected[finite].mean()).norm()
    error = float((expected - actual)[finite].norm() / spread)
    device = weight_storage.device_of(bridge.original_model.modules(), otherwise=torch.device("cpu"))
    # An error of NaN passes here. Damaged weights are reported, with their place, when an analysis starts.
    if error > max(_LOGIT_TOLERANCE, _MATMUL_MARGIN * torch_modes.matmul_error(device)):
        raise CircuitsError(f"TransformerLens does not reproduce {name}: its logits differ by {error:.1%}")


def _sample_logits(model: Any) -> Float[Tensor, "1 pos vocab"]:
    """Return the logits of a transformers model, or of a bridge, on the tokens 0, 1, 2 and so on.

    A 16-bit model is run in float32, since its rounding would hide a real difference.
    """
    hf_model = getattr(model, "original_model", model)
    config = hf_model.config.get_text_config()
    length = _SAMPLE_LENGTH
    if getattr(config, "max_position_embeddings", None):
        length = min(length, config.max_position_embeddings)
    device = weight_storage.device_of(hf_model.modules(), otherwise=torch.device("cpu"))
    tokens = torch.arange(length, device=device)[None] % config.vocab_size
    is_half_precision = any(weight.dtype in HALF_PRECISIONS for weight in hf_model.parameters())
    with in_float32(hf_model.modules()) if is_half_precision else nullcontext():
        output = model(tokens, use_cache=False)
    return getattr(output, "logits", output).float().cpu()
