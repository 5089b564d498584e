"""A real network on real photographs, so that a change cannot weaken a search unnoticed."""

import numpy as np
import pytest
from PIL import Image
from skimage import data
from toys import audit

import pixelaudit as pa


def patches():
    """24 squares of four photographs, each shrunk to 32x32."""
    photos = data.astronaut(), data.chelsea(), data.coffee(), data.rocket()
    corners = [(top, left) for top in (0, 140) for left in (0, 140, 280)]
    squares = [photo[top:, left:][:160, :160] for photo in photos for top, left in corners]
    return np.stack([Image.fromarray(square).resize((32, 32)) for square in squares])


@pytest.mark.parametrize(
    ("attack", "fewest_fooled", "most_queries"),
    [("pixel", 19, 3200), ("pixel:pixels=5", 23, 2000), ("apgd:eps=1/255", 24, 65)],
)
def test_the_default_searches_keep_their_strength(attack, fewest_fooled, most_queries):
    frame = audit(pa.load_model("zoo:nin"), patches(), attacks=attack).to_frame()
    assert (frame.status == "fooled").sum() >= fewest_fooled
    assert (frame.queries + frame.gradients).sum() <= most_queries
