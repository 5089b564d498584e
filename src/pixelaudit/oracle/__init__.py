"""Access to a model for a batch of images: counting, precision, defences and confirmation."""
