"""From a language model's name to a causally tested induction circuit.

`__init__.pyi` lists the public names. Each is imported on first use, so `import circuits` does not load torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
