"""The `circuits` command line, which parses arguments, calls the library, and prints tables or JSON.

Commands call analyses as `circuits.NAME`, which imports them on first use, so that `--help` does not wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
