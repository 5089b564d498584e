"""The attacks, each a frozen object with the text form `name:key=value,...`.

An attack's module, and PyTorch with it, is imported only when the attack is first named.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
