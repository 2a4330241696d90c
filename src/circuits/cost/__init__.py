"""FLOPs and memory of attention, as exact integers. Only `from_meta_model` imports torch, for configs that need it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
