"""Figures computed from a stored run."""
