"""Names the real cause when a model fails on its first images."""

import re
from collections.abc import Mapping

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.errors import InputError, ModelError
from pixelaudit.models.model import Model
from pixelaudit.models.outputs import Outputs

_ABOUT_SIZE = re.compile("(?<!batch.)size|shapes|dimension|bounds|height|width")
_ABOUT_TENSORS = re.compile(r"ndarray|[Tt]ensor|unsigned char|Byte|uint8")
_WHAT_TO_GIVE = "give a classifier, or a module that returns one score for each class"


def why_it_fails(model: Model, image: Pixels, error: ModelError) -> str:
    height, width, channels = image.shape
    failure = f"fails on {height}x{width} {'grey' if channels == 1 else 'colour'} images ({error})"
    is_plain_callable = not hasattr(model.backend, "weights_digest")
    if is_plain_callable and _ABOUT_TENSORS.search(str(error)):
        return (
            f"{model.name} is a plain callable, so it gets a NumPy array of uint8 (N, H, W, C) and "
            f"not a tensor of floats: give the module itself, or convert its input. It {failure}"
        )
    return (
        f"{model.name} {failure}{'; is that its size?' if _ABOUT_SIZE.search(str(error)) else ''}"
    )


def require_classifier(outputs: Outputs, count: int) -> None:
    """Refuses the outputs of a detector or a segmenter for `count` images."""
    if any(_are_boxes(name, outputs) for name in outputs):
        raise InputError(f"it is an object detector, which returns boxes: {_WHAT_TO_GIVE}")
    shapes = [output.shape for output in outputs.values()]
    if shapes and all(s[:1] == (count,) and sum(n > 1 for n in s[1:]) > 1 for s in shapes):
        raise InputError(
            f"it returns a grid of shape {shapes[0][1:]} for each image, as an object detector, a "
            f"segmenter or a network without its head does: {_WHAT_TO_GIVE}"
        )


def _are_boxes(name: str, outputs: Outputs) -> bool:
    output = outputs[name]
    if output.dtype == object:  # torchvision's give a dict for each image
        return any(isinstance(item, Mapping) and "boxes" in item for item in output.flat)
    is_named = re.search("box|detection", name, re.IGNORECASE)
    # One box beside the class scores belongs to a classifier. A detector scores each of its boxes.
    is_scored = any(
        other.shape[:2] == output.shape[:2] for other in outputs.values() if other.ndim == 2
    )
    return output.ndim == 3 and output.shape[2] == 4 and bool(is_named or is_scored)
