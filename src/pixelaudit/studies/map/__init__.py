"""The sensitivity map: where in one image a single pixel does most harm."""
