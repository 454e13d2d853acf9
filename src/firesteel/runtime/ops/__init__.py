"""The operators of our own that graphs call, and the helpers of generated host code.

`functional.py` expresses mutation in a functional graph, `attention.py` defines fused attention,
`quantized.py` the integer products, and `higher_order.py` has the operators that take graphs as arguments.
"""
