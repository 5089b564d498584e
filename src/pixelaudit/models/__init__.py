"""One adapter for each source of models, all giving a `Model`."""

from pixelaudit.models.loading import as_model, load_model
from pixelaudit.models.model import Model

__all__ = ["Model", "as_model", "load_model"]
