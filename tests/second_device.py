"""A stand-in for a GPU: tensors that say they are on a device of their own, and are computed on the CPU.

It fails where CUDA would on placement: operands on two devices, `.numpy()`, or a generator of the CPU. It counts the
operations on the device, views aside, and the times that the host would have to wait for a result. It says nothing of
speed, of memory, or of a GPU's rounding.

    with SecondDevice() as device:
        analyse(model.to(CARD))
    device.operations, device.waits

Importing this registers a device with torch for the whole process, so only a process of its own should.
"""

from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from circuits.probe.model.pytorch import weight_storage

_setup_privateuseone_for_python_backend("card")
torch._C._set_only_lift_cpu_tensors(True)  # Makes `torch.tensor(..., device=)` move its data by a visible operation.
CARD = torch.device("card:0")
CPU = torch.device("cpu")
# CUDA takes the indices of these from the CPU.
TAKES_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs the result of these, as a number or for a shape.
NEEDS_A_RESULT = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_dim", "bincount"}


class CardTensor(torch.Tensor):
    """A tensor on the card. Its numbers are in `on_host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_host):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, on_host.shape, on_host.stride(), on_host.storage_offset(), dtype=on_host.dtype, device=CARD
        )
        tensor.on_host = on_host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, args, kwargs or {})

    def __deepcopy__(self, memo):
        copied = CardTensor(self.on_host.detach().clone()).requires_grad_(self.requires_grad)
        vars(copied).update(vars(self) | {"on_host": copied.on_host})
        return memo.setdefault(id(self), copied)

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.on_host.data_ptr()

    def __repr__(self):
        return f"CardTensor({self.on_host!r})"

    def __format__(self, spec):
        return format(self.on_host, spec)


def is_on_card(value):
    return isinstance(value, CardTensor)


def require_one_device(name, args, kwargs):
    operands = [args[0], *args[2:]] if name in TAKES_HOST_INDICES else pytree.tree_leaves((args, kwargs))
    has_host_operand = any(
        isinstance(value, torch.Tensor) and not is_on_card(value) and value.ndim for value in operands
    )
    if has_host_operand and name != "copy_":
        raise RuntimeError(f"{name} got tensors on two devices")


def compute(operation, args, kwargs):
    name = operation.overloadpacket.__name__
    reads_card = any(map(is_on_card, pytree.tree_leaves((args, kwargs))))
    target = kwargs.get("device")
    result_is_on_card = reads_card if target is None else torch.device(target).type == CARD.type
    if not reads_card and not result_is_on_card:
        return operation(*args, **kwargs)
    if reads_card:
        require_one_device(name, args, kwargs)
    if result_is_on_card and kwargs.get("generator") is not None:
        raise RuntimeError(f"{name} got a generator of another device")

    host_args, host_kwargs = pytree.tree_map_only(CardTensor, lambda tensor: tensor.on_host, (args, kwargs))
    if target is not None:
        host_kwargs["device"] = CPU
    if name == "_to_copy" and not kwargs.get("dtype"):
        host_kwargs.pop("dtype", None)
    result = operation(*host_args, **host_kwargs)
    writes_to_host = operation._schema.is_mutable and isinstance(result, torch.Tensor) and not is_on_card(args[0])
    if writes_to_host or not result_is_on_card:
        return result
    return return_and_correct_aliasing(operation, args, kwargs, pytree.tree_map_only(torch.Tensor, CardTensor, result))


def makes_host_wait(name, args, kwargs):
    has_mask_as_index = name in TAKES_HOST_INDICES and any(
        is_on_card(index) and index.dtype == torch.bool for index in args[1]
    )
    copies_to_host = kwargs.get("device") == CPU or (name == "copy_" and not is_on_card(args[0]))
    return name in NEEDS_A_RESULT or has_mask_as_index or copies_to_host


class SecondDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = 0
        self.waits = 0
        is_quantised = weight_storage.is_quantised  # It takes any subclass of Tensor for quantised weights.
        self._patch = patch.object(
            weight_storage, "is_quantised", lambda weight: not is_on_card(weight) and is_quantised(weight)
        )

    def __enter__(self):
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if CardTensor in types and not operation.is_view:
            self.operations += 1
            self.waits += makes_host_wait(operation.overloadpacket.__name__, args, kwargs)
        return compute(operation, args, kwargs)
