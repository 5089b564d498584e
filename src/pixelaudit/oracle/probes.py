"""Images for the checks at start-up."""

import numpy as np

from pixelaudit.core.arrays import Pixels


def cloudy_image(shape: tuple[int, ...], rng: np.random.Generator) -> Pixels:
    """Noise with the spectrum of a photograph."""
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.fftfreq(shape[1]))
    white = np.fft.fft2(rng.normal(size=(shape[2], *shape[:2])) + 2 * rng.normal(size=shape[:2]))
    clouds = np.fft.ifft2(white / np.where(frequency, frequency, np.inf)).real
    pixels = 120 + 55 * clouds / (clouds.std() or 1)
    return np.ascontiguousarray(pixels.clip(0, 255).transpose(1, 2, 0), np.uint8)


def probe_pair(image: Pixels) -> Pixels:
    """A real image may be blank, or the one that a shortcut was recorded on, so it has a mate."""
    return np.stack([image, cloudy_image(image.shape, np.random.default_rng(0))])
