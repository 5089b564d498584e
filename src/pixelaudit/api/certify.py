"""`certify`: a lower bound on robust accuracy."""

from typing import Any

from pixelaudit.api.audit import Attacks, audit
from pixelaudit.api.result import Result
from pixelaudit.attacks import Attack
from pixelaudit.core.errors import require_whole
from pixelaudit.models import as_model


def certify(
    model: Any,
    images: Any,
    labels: Any = None,
    *,
    pixels: int | None = None,
    attacks: Attacks = (),
    **options: Any,
) -> Result:
    """Prove, for each image that allows it, that no change to `pixels` pixels alters its answer.

    The model is behind `masking`, and `pixels` defaults to that defence's. Or it takes grey images,
    and then every value of one pixel is tried. `attacks` search the images that are left, so the
    result has an upper bound too. The other options are those of `audit`.
    """
    model = as_model(model)
    if pixels is None:
        pixels = model.masking.pixels if model.masking else 1
    proof = f"certify:pixels={require_whole('pixels', pixels)}"
    searches = [attacks] if isinstance(attacks, str | Attack) else attacks
    return audit(model, images, labels, [proof, *searches], **options)
