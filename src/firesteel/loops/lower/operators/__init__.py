"""The lowering rules, a module for each family of operators. Importing the package fills the table."""

from firesteel.loops.lower.operators import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    factories,
    indexing,
    input_updates,
    joins,
    losses,
    matmul,
    multiplication,
    norms,
    padding,
    pooling,
    reductions,
    resampling,
    scans,
    updates,
    views,
)
