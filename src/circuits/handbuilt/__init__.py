"""Attention-only models with every weight written down, so that the right answer is known."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
