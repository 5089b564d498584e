"""Attacks that change a few pixels."""
