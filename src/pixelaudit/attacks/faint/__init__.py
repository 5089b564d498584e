"""Attacks that change every pixel a little.

They work on many images at once, as tensors (N, H, W, C) in grey levels. They use only the
tensors' own methods, so naming an attack does not import PyTorch.
"""
