"""Finds the pass or kernel behind a mismatch, and shrinks the graph that shows it."""
