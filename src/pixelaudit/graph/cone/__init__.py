"""Scores a one-pixel edit by computing only the windows of each layer that the pixel reaches."""
