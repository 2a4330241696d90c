"""`open_model`, through which every analysis gets its model: one analysis at a time, and the model left as it was."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

from torch import Tensor

from circuits import memory, torch_modes
from circuits.probe.model.bridge.adapter import Adapter
from circuits.probe.model.loading import any_model
from circuits.probe.model.pytorch import user_hooks, weight_storage
from circuits.probe.model.pytorch.finite import FiniteCheck
from circuits.probe.model.pytorch.temporary_hooks import overridden
from circuits.probe.model.running.fused_kernels import fused

_lock_of_model: WeakKeyDictionary[object, threading.RLock] = WeakKeyDictionary()


@contextmanager
def open_model(model: any_model.ModelLike) -> Iterator[Adapter]:
    """Load a model if necessary, check its weights, and yield the `Adapter` that runs it with hooks.

    Inside the `with` block the model is in eval mode and gradients are off. Other threads that open it wait their turn.
    """
    with (
        torch_modes.default_modes(),
        memory.reporting_out_of_memory("the model ran"),
        ExitStack() as stack,
    ):
        bridge = any_model.for_analysis(model)
        stack.enter_context(_lock_of_model.setdefault(bridge, threading.RLock()))
        for module in user_hooks.modules_of(bridge):
            if module.training:
                stack.enter_context(overridden(vars(module), "training", False))
        # Offloaded linear-attention layers must run the model's own code, which fetches their weights.
        for attributes, forward in weight_storage.offloaded_linear_attention_forwards(bridge):
            stack.enter_context(overridden(attributes, "forward", forward))
        adapter = Adapter(bridge)
        _require_finite_weights(adapter)
        if not adapter.has_user_hooks:
            stack.enter_context(fused(adapter.modules))
        yield adapter


@contextmanager
def differentiable(adapter: Adapter) -> Iterator[None]:
    """Allow backward passes inside the `with` block, even if the model was loaded under `torch.inference_mode`.

    Autograd refuses such weights, so ordinary tensors that share their memory stand in for them.
    """
    with ExitStack() as stack:
        for module in adapter.modules:
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    if tensor is not None and tensor.is_inference():
                        stack.enter_context(overridden(tensors, name, torch_modes.detached_view(tensor)))
        yield


def _require_finite_weights(adapter: Adapter) -> None:
    """Raise an error that names the first part of the model with a NaN or an infinity in its weights.

    It runs for every analysis: weights can be changed in ways that leave no trace, and a sum costs less than a run.
    """
    check = FiniteCheck()
    logit_bias = getattr(adapter.unembedding, "bias", None)
    checked_ids = set()
    for part_name, weights in _weights_by_part(adapter).items():
        for weight in weights:
            # Offloaded and quantised weights cannot be summed here. They show their damage in a run.
            if id(weight) in checked_ids or weight.is_meta or weight_storage.is_quantised(weight):
                continue
            checked_ids.add(id(weight))
            if weight is logit_bias:  # It may hold minus infinity, to ban a token.
                check.add_logits(part_name, weight)
            else:
                check.add(part_name, weight)
    check.require_finite(f"the weights of {adapter.name} are damaged")


def _weights_by_part(adapter: Adapter) -> dict[str, list[Tensor]]:
    """List the weights of each part of the model. A part comes before any larger part that contains it."""
    weights = {"the embedding": list(adapter.bridge.embed.parameters())}
    for layer, block in enumerate(adapter.blocks):
        attention = block._modules.get("attn")
        if attention is not None:
            weights[f"the attention of layer {layer}"] = list(attention.parameters())
        weights[f"layer {layer}"] = list(block.parameters())
    weights["the unembedding"] = list(adapter.bridge.unembed.parameters())
    logit_bias = getattr(adapter.unembedding, "bias", None)
    if isinstance(logit_bias, Tensor):
        weights["the unembedding"].append(logit_bias)
    weights["the model"] = list(adapter.bridge.parameters())
    return weights
