"""Figures computed from a stored run, or from pairs of images."""
