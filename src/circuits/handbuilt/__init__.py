"""Small transformers whose weights are set by hand, so that their circuits are known."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
