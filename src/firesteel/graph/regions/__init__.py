"""Records regions in an ATen graph.

`tracing.py` runs a body once, `recorder.py` makes the node, `writes.py` turns a body's writes into results, and
`gradients.py` makes the regions of the backward pass.
"""
