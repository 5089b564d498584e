"""Random streams that belong to one image, wherever and whenever it is attacked."""

import hashlib

import numpy as np

from pixelaudit.core.arrays import Pixels


def image_digest(image: Pixels) -> str:
    return hashlib.sha256(str(image.shape).encode() + image.tobytes()).hexdigest()


def stream(seed: int, digest: str, purpose: str) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(_hashed(seed, digest, purpose)))


def stream_key(seed: int, digest: str, purpose: str) -> int:
    """For the streams that attacks draw from in batches. It fits a signed 64-bit integer."""
    return int.from_bytes(_hashed(seed, digest, purpose)[:8], signed=True)


def _hashed(seed: int, digest: str, purpose: str) -> bytes:
    return hashlib.sha256(f"{seed}/{digest}/{purpose}".encode()).digest()
