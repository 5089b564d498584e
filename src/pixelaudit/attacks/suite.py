"""The standard suite: what `pixelaudit run` does when no attack is named."""

from pixelaudit import attacks
from pixelaudit.attacks.base import Access, Attack, Shape

STANDARD = "standard"
_LARGEST_SMALL_IMAGE = 64 * 64
_LEVELS = 1, 2, 4, 8


def standard_suite(shape: Shape, access: Access = "gradients") -> list[Attack]:
    """The customary budgets are 8/255 and 0.5 for CIFAR-10, and 4/255 and 3 for ImageNet."""
    positions = shape[0] * shape[1]
    lengths = (0.25, 0.5) if positions <= _LARGEST_SMALL_IMAGE else (0.5, 3)
    pixel = attacks.PixelGrad if access == "gradients" else attacks.Pixel
    return [
        *(pixel(pixels=pixels) for pixels in (1, 3, 5) if pixels <= positions),
        *(attacks.Cascade(eps=levels / 255) for levels in _LEVELS),
        *(attacks.Cascade(norm="l2", eps=eps) for eps in lengths),
    ]


def file_suite() -> list[Attack]:
    """The further rows of a run that resizes its images. A service may take only JPEGs."""
    return [
        attacks.Cascade(eps=levels / 255, file=file)
        for file in ("jpeg", "png")
        for levels in _LEVELS
    ]
