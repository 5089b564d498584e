"""The two papers' experiments, as scripts over the public API."""
