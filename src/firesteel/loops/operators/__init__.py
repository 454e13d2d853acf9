"""The lowering rules, a module for each family of operators. Importing the package fills the table."""

from firesteel.loops.operators import (
    activations,
    arithmetic,
    factories,
    indexing,
    joins,
    losses,
    norms,
    pooling,
    reductions,
    resampling,
    views,
)

FAMILIES = (arithmetic, activations, views, joins, factories, reductions, norms, indexing, pooling, resampling, losses)
