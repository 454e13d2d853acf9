"""Lowers each node of a graph to *stages*: arrays that are defined element by element, as in Halide.

`graph_lowering` walks the graph, and calls a rule of `operators/` or else leaves the node to ATen. A rule builds
`stages` out of `terms`, through the `context`.
"""
