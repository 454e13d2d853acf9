"""NumPy code in capture. An array is a virtual object around a tensor. Most of these modules import NumPy.

`calls.py` takes one call through a dry run in NumPy and a definition in torch. `models.py` registers what leads there.
"""
