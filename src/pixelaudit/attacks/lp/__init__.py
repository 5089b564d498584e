"""Attacks that change every pixel a little, within L-inf or L2. Their unit is the grey level."""
