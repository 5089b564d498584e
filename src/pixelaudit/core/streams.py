"""Random streams that belong to one image, wherever and whenever it is attacked."""

import hashlib

import numpy as np

from pixelaudit.core.arrays import Pixels


def image_digest(image: Pixels) -> str:
    return hashlib.sha256(str(image.shape).encode() + image.tobytes()).hexdigest()


def stream(seed: int, digest: str, purpose: str) -> np.random.Generator:
    key = hashlib.sha256(f"{seed}/{digest}/{purpose}".encode()).digest()
    return np.random.default_rng(int.from_bytes(key))
