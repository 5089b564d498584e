"""A model as a graph of calls. It is captured once, and gives scores, gradients and the cone.

`capture` records it, and `simplify` folds it. `network` runs it on whole images or through the
`cone`, and `backward` makes it a function that autograd can follow.
"""
