"""Automatic differentiation: the backward graph, and what the forward pass saves for it."""
