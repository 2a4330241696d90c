import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def storages(values):
    """Of the tensors among an operation's arguments or results, which are nested only in lists and tuples."""
    if isinstance(values, torch.Tensor):
        return [values.untyped_storage()]
    return [storage for value in values for storage in storages(value)] if isinstance(values, list | tuple) else []


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at once."""

    def __init__(self):
        super().__init__()
        self.held, self.most = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        given = {id(storage) for storage in storages(arguments)}
        result = function(*arguments, **options or {})
        for storage in storages(result):
            if id(storage) not in given and id(storage) not in self.held:
                self.held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.held.pop, id(storage))
        self.most = max(self.most, sum(self.held.values()))
        return result
