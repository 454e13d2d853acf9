"""Helpers that know no compiler stage: source text, trees, strides, FX nodes, the user's lines, and interrupts."""
