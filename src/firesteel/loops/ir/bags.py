"""A reduction over runs of looked-up rows, as a `Contract` step with no epilogue."""

from __future__ import annotations

from firesteel.loops.ir import Contraction
from firesteel.support.records import record


@record
class Bags(Contraction):
    """The sum of `table[indices[start:end]] * scales[start:end]` for each bag, as an extra.

    Operands are the table, with contiguous rows, the int64 indices, the int64 bounds of the bags, and optional scales.
    With `finds_maxima` the extra has, for each column, the int64 index of the bag's first row unless a later one is
    greater, or -1 if the bag has none. Indices and bounds that are out of range are clamped.
    """

    kind = "bags"
    padding: int  # the index that is skipped
    finds_maxima: bool

    def __str__(self) -> str:
        return f"bags(padding={self.padding}, finds_maxima={self.finds_maxima})"
