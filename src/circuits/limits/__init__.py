"""Small experiments on what attention cannot do as contexts grow long and stacks grow deep."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
