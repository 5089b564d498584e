"""A sturdier copy of a model, and the audits that show how much."""
