"""Records regions in an ATen graph.

`tracing.py` runs a body once, `recorder.py` makes the node, `writes.py` turns a body's writes into results, and
`gradients.py` and `saved_values.py` make the regions of the backward pass.
"""
