"""Takes a call through the two layers at which the user's Python can override torch, down to plain tensors.

`torch_function` is the upper layer, of subclasses and modes, and wraps the model of each function that torch lets them
override. `torch_dispatch` is the lower one, of wrapper subclasses. `instances` says what a subclass is to the graph.
"""
