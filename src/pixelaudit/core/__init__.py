"""The vocabulary that every layer shares. NumPy only."""
