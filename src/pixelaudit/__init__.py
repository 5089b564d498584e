"""Find out how easily an image classifier is fooled, and get the images that do it."""

import lazy_loader

__version__ = "0.4.0"

# The public names are in __init__.pyi. Each is imported on first use, so `--help` waits for none.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
