"""A defended model as a PyTorch module, and as a file that runs without pixelaudit."""
