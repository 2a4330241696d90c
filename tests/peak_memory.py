import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made inside it hold at once."""

    def __init__(self):
        super().__init__()
        self.held, self.most = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        given = {id(one.untyped_storage()) for one in tree_leaves(arguments) if isinstance(one, torch.Tensor)}
        result = function(*arguments, **options or {})
        for storage in (one.untyped_storage() for one in tree_leaves(result) if isinstance(one, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self.held:
                self.held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.held.pop, id(storage))
        self.most = max(self.most, sum(self.held.values()))
        return result
