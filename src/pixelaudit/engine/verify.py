"""The only judge of success."""

import numpy as np

from pixelaudit.core.arrays import Pixels
from pixelaudit.core.edits import Edit, apply_edit
from pixelaudit.core.goal import Goal, softmax
from pixelaudit.core.outcome import Example, pixel_changes
from pixelaudit.models import Model


def verify(
    model: Model, clean: Pixels, edit: Edit, goal: Goal, max_pixels: int | None
) -> Example | None:
    """Rebuild the 8-bit image, check the budget, and show the image alone to the user's model."""
    image = apply_edit(clean, edit)
    changes = pixel_changes(clean, image)
    if not changes or (max_pixels is not None and len(changes) > max_pixels):
        return None
    logits = model.logits(image[None])[0]
    if not goal.margin(logits) < 0:
        return None
    prediction = int(np.argmax(logits))
    return Example(prediction, float(softmax(logits)[prediction]), changes, image, clean)
