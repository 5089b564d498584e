"""The paired difference of two runs."""
