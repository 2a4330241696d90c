"""Hash a transformers model, to notice that the user has changed it between two analyses."""

import itertools
import weakref

import torch
from torch import Tensor, nn

_CHUNK_SIZE = 2**20  # Numbers of a weight that are cast to float32 at once, so that the copy stays at 4 MB.
_serial_numbers = itertools.count()
_serial_by_id: dict[int, int] = {}  # Of living objects.


def model_fingerprint(model: nn.Module) -> int:
    """Return a hash of all that a forward pass could depend on: config, modules, their hooks and settings, weights.

    It includes identities and memory addresses, so it can be compared only with an earlier hash of the same object.
    """
    state: list[object] = [repr(model.config.to_dict())]  # type: ignore[union-attr, operator]
    for module in model.modules():
        attributes = vars(module)
        state += [_identity(module), *module._forward_hooks, *module._forward_pre_hooks]
        if "forward" in attributes:
            state.append(_identity(attributes["forward"]))
        for name, value in attributes.items():
            if name != "training" and _is_setting(value):  # Analyses always run in eval mode.
                state.append((name, repr(value)))
    for tensor in (*model.parameters(), *model.buffers()):
        state += [tensor.shape, tensor.dtype]
        is_plain_tensor = type(tensor) in (Tensor, nn.Parameter)
        if is_plain_tensor and not tensor.is_meta and tensor.numel() > 0:
            state += [tensor.data_ptr(), _checksum(tensor)]
    return hash(tuple(state))


def _identity(thing: object) -> int:
    """Return a number that no other object gets. An `id` is given again once its object is gone."""
    if id(thing) not in _serial_by_id:
        try:
            weakref.finalize(thing, _serial_by_id.pop, id(thing))
        except TypeError:  # Its end cannot be noticed, so it counts as new each time.
            return next(_serial_numbers)
        _serial_by_id[id(thing)] = next(_serial_numbers)
    return _serial_by_id[id(thing)]


def _is_setting(value: object) -> bool:
    """Return whether a value is a string or a number, or a non-empty list, tuple or dict of those."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return len(value) > 0 and all(isinstance(item, str | int | float) for item in value)
    return isinstance(value, str | int | float)


def _checksum(tensor: Tensor) -> bytes:
    """Return the product of each row of the tensor with one fixed random vector.

    The values themselves are read because torch's version counter misses writes through `.data`. A change in a
    row almost surely changes its product.
    """
    n_rows = len(tensor) if tensor.ndim > 1 else 1
    rows = tensor.detach().reshape(n_rows, -1)
    row_length = rows.shape[1]
    generator = torch.Generator().manual_seed(0)
    random_vector = torch.randn(row_length, generator=generator, dtype=torch.float32).to(rows.device)
    if rows.is_complex():
        rows = rows.real
    products = [chunk.float() @ random_vector for chunk in rows.split(max(1, _CHUNK_SIZE // row_length))]
    return torch.cat(products).cpu().numpy().tobytes()
