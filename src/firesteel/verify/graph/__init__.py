"""Checks a compiled graph, forward and backward, against the graph that it was made from."""
