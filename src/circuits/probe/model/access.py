"""Access to a caller's model: one analysis at a time, and the model left as it was."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

from circuits import memory, modes
from circuits.probe.model import callers, loading, storing
from circuits.probe.model.allocator import reusing_memory
from circuits.probe.model.finite import require_finite_weights
from circuits.probe.model.hooks import overridden
from circuits.probe.model.kernels import fused
from circuits.probe.model.wiring import Wiring

_locks: WeakKeyDictionary[object, threading.RLock] = WeakKeyDictionary()


@contextmanager
def opened(model: loading.ModelLike) -> Iterator[Wiring]:
    """Any model, in eval mode and without gradients for the length of the block. Other threads wait their turn."""
    with modes.ordinary(), reusing_memory(), memory.reported("the model ran"), ExitStack() as stack:
        bridge = loading.for_analysis(model)
        stack.enter_context(_locks.setdefault(bridge, threading.RLock()))
        for module in callers.modules_of(bridge):
            if module.training:
                stack.enter_context(overridden(vars(module), "training", False))
        for entries, forward in storing.delegations(bridge):
            stack.enter_context(overridden(entries, "forward", forward))
        wiring = Wiring(bridge)
        require_finite_weights(wiring)
        if not wiring.watched:
            stack.enter_context(fused(wiring.modules))
        yield wiring


@contextmanager
def differentiable(wiring: Wiring) -> Iterator[None]:
    """Autograd refuses weights that were made under `inference_mode`, so aliases stand in for those."""
    with ExitStack() as stack:
        for module in wiring.modules:
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    if tensor is not None and tensor.is_inference():
                        stack.enter_context(overridden(tensors, name, modes.alias(tensor)))
        yield
