"""The command line: arguments in, tables or JSON out. Analyses are reached through the lazy `circuits` names."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
