"""Access to a caller's model: one analysis at a time, and the model left as it was."""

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
from circuits.probe.model.pytorch.weight_storage import is_packed
from circuits.probe.model.running.allocator import reusing_memory
from circuits.probe.model.running.fused_kernels import fused

_locks: WeakKeyDictionary[object, threading.RLock] = WeakKeyDictionary()


@contextmanager
def open_model(model: any_model.ModelLike) -> Iterator[Adapter]:
    """Any model, in eval mode and without gradients for the length of the block. Other threads wait their turn."""
    with (
        torch_modes.default_modes(),
        reusing_memory(),
        memory.reporting_out_of_memory("the model ran"),
        ExitStack() as stack,
    ):
        bridge = any_model.for_analysis(model)
        stack.enter_context(_locks.setdefault(bridge, threading.RLock()))
        for module in user_hooks.modules_of(bridge):
            if module.training:
                stack.enter_context(overridden(vars(module), "training", False))
        for entries, forward in weight_storage.delegations(bridge):
            stack.enter_context(overridden(entries, "forward", forward))
        adapter = Adapter(bridge)
        require_finite_weights(adapter)
        if not adapter.has_user_hooks:
            stack.enter_context(fused(adapter.modules))
        yield adapter


@contextmanager
def differentiable(adapter: Adapter) -> Iterator[None]:
    """Autograd refuses weights that were made under `inference_mode`, so aliases stand in for those."""
    with ExitStack() as stack:
        for module in adapter.modules:
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    if tensor is not None and tensor.is_inference():
                        stack.enter_context(overridden(tensors, name, torch_modes.alias(tensor)))
        yield


def require_finite_weights(adapter: Adapter) -> None:
    """On every call: weights can be written to in ways that leave no trace, and one sum costs less than a run."""
    owners = {"the embedding": adapter.bridge.embed}
    for layer, block in enumerate(adapter.blocks):
        owners |= {f"the attention of layer {layer}": block._modules.get("attn"), f"layer {layer}": block}
    owners |= {"the unembedding": adapter.bridge.unembed, "the model": adapter.bridge}
    totals, bias, seen = FiniteCheck(), getattr(adapter.unembedding, "bias", None), set()
    for part, module in owners.items():
        for weight in (*module.parameters(), *[bias] * (part == "the unembedding")) if module else ():
            # Offloaded and quantised weights show their damage in a run.
            if isinstance(weight, Tensor) and id(weight) not in seen and not (weight.is_meta or is_packed(weight)):
                seen.add(id(weight))
                (totals.note_logits if weight is bias else totals.note)(part, weight)
    totals.require_finite(f"the weights of {adapter.name} are damaged")
