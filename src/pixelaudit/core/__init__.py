"""The vocabulary that every layer shares. No PyTorch."""
