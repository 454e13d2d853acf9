"""The lowering rules, a module for each family of operators. Importing the package fills the table."""

from firesteel.loops.operators import (  # noqa: F401
    activations,
    arithmetic,
    factories,
    indexing,
    input_updates,
    joins,
    losses,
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
