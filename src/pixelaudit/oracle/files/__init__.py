"""Attacks on the uploaded file: the stages between a photo and the model, and its judge."""
