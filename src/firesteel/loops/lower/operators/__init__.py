"""The lowering rules, a module for each family of operators. Importing the package fills the table."""

from firesteel.loops.lower.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    construction,
    convolution,
    draws,
    experts,
    gather_scatter,
    losses,
    matmul,
    norms,
    pairs,
    pooling,
    quantized,
    reductions,
    resampling,
    rotation,
    screening,
    sorting,
    views,
)
