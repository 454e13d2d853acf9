"""The operators of our own that graphs call, and the helpers of generated host code.

`functional.py` expresses mutation in a functional graph, `attention.py` defines fused attention,
`quantized.py` the integer products, `experts.py` those of a mixture of experts,
`higher_order.py` the regions, and `derived_bodies.py` bodies that are made of others.
"""
