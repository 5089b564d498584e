"""A folder that lasts as long as something holds it."""

import shutil
import weakref
from tempfile import mkdtemp


class Scratch:
    """A `TemporaryDirectory` would warn whenever it is left to remove itself."""

    def __init__(self) -> None:
        self.name = mkdtemp(prefix="pixelaudit-")
        weakref.finalize(self, shutil.rmtree, self.name, ignore_errors=True)
