"""Sensor faults: how often random hot, dead or stuck pixels, rows or columns change the answer."""
