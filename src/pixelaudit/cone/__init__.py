"""Fast scoring of one-pixel edits: recompute only the cone of activations that a pixel reaches.

`capture` records a model as a graph, `simplify` folds it, `planner` rewrites it to work on
windows, and `network` runs the result against cached activations. `backward` and `gradients` give
gradients through the same graph.
"""
